"""Planned reads: the records that are known to come next, read in the order of the files. See docs/reading.md."""

from shufcache.stores.planner.windows import planned

__all__ = ["planned"]
