"""Stream, Dataset and Cache, and the functions that make them."""
