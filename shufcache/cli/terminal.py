"""Text that comes from a cache or a file's name, made unable to drive a terminal."""

import re
import sys

import click

# Controls, and the characters that reorder a line. Joiners and direction marks are part of ordinary writing.
_ACTIVE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_ACTIVE_IN_LINES, _ACTIVE_IN_A_LINE = re.compile(f"[{_ACTIVE}]"), re.compile(f"[{_ACTIVE}\t\n\u2028\u2029]")


def _escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"  # as JSON spells it, so that JSON stays valid


def inert_line(text: str) -> str:
    return _ACTIVE_IN_A_LINE.sub(_escape, text)


def say(text: str, *, err: bool = False) -> None:
    """Print one line, whatever it holds."""
    say_lines(inert_line(text) + "\n", err=err)


def say_lines(text: str, *, err: bool = False) -> None:
    """Print text that keeps its tabs and line feeds, whatever the locale can encode."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    text = _ACTIVE_IN_LINES.sub(_escape, text)
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=False, err=err)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(nbytes: int) -> str:
    for unit, name in (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return counted(nbytes, "byte")
