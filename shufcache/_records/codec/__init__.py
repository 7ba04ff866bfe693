"""Records to bytes and back, and many records' bytes to one batch. Knows nothing of files or order."""
