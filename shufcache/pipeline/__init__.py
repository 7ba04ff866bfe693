"""Stream and Dataset, and the operations behind them. Knows nothing of stores.

`stream.py` holds the classes that users see. Each wraps an operation from the other modules, which do the work.
"""
