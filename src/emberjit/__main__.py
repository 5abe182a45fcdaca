"""`python -m emberjit` is the `emberjit` command."""

from emberjit.cli import main

if __name__ == "__main__":
    main()
