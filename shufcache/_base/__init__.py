"""Utilities that know nothing of caches: checks of arguments, the disk, threads and progress bars."""

import logging

log = logging.getLogger("shufcache")
