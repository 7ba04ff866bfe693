"""Records as bytes and as batches. Knows nothing of files or order."""
