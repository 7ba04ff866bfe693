"""Stream and Dataset, and the operations behind them. Knows nothing of stores.

`stream.py` holds the classes that users see, and `iterator.py` their iterator. Each Stream wraps an operation,
as `ops.py` defines it, and the operations do the work.
"""
