"""Running a function on threads or processes, for `map`."""
