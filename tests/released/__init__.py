"""Golden tests: what a release stored or promised still holds.

`tests/fixtures/released/COMMIT/` maps Python expressions to what that release made of them. Users' caches, saved
states and runs depend on these results, so when a test here fails, change the code back. Never record a release again.
"""
