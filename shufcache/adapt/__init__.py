"""Everything that writes a cache: the adapt pass, merging and copying, under one lock and one commit."""

import logging

log = logging.getLogger("shufcache")
