"""Trials that try to make shufcache lose, repeat or change a record. Run them with `python -m stress`."""
