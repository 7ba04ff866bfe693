"""Where a cache lies, and its checksummed bytes by record number. Knows nothing of what the bytes mean."""
