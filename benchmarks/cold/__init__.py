"""Reading a cache that is not in memory: from a cold disk, a simulated spinning disk and S3."""
