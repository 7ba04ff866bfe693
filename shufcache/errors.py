"""The errors that shufcache raises, beside Python's own."""


class ShufcacheError(Exception):
    """The base of shufcache's errors."""


class NotAdaptedError(ShufcacheError):
    """A cache was read before `adapt()` completed it, or after it went stale."""


class NotIndexableError(ShufcacheError, TypeError):
    """A length or a position was asked of a Stream, which can only be iterated."""


class UnsupportedTypeError(ShufcacheError, TypeError):
    """A record holds a type that cannot be stored, or that this program cannot rebuild."""


class CorruptCacheError(ShufcacheError):
    """Stored bytes are damaged or missing."""


class CacheChangedError(ShufcacheError):
    """The build that this Cache opened has been replaced."""


class FormatVersionError(ShufcacheError):
    """The cache was written by a newer release of shufcache."""
