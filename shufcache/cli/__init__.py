"""The `shufcache` command. `interface.py` declares it, and `running.py` decides how it ends."""

from typing import NoReturn

from shufcache.cli.interface import commands
from shufcache.cli.running import run

__all__ = ["main"]


def main() -> NoReturn:
    """The entry point."""
    run(commands)
