"""`python -m shufcache`."""

from shufcache.cli import main

if __name__ == "__main__":
    main()
