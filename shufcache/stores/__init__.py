"""Checksummed bytes by number, in flat or LMDB parts. Knows nothing of what the bytes mean."""
