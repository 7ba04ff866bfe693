"""The graph of operations behind every Stream, and passes over it. Knows nothing of stores. Start with `op.py`."""
