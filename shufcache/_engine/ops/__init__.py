"""The operations, one family in each module."""
