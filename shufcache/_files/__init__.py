"""The files that users name: patterns, listings, fingerprints and formats."""
