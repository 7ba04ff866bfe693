"""Writing one epoch as files that other tools read. Each format is one module, and `shards.py` drives them."""
