"""Runs the `mpg` command for `python -m mpg_annotator`."""

from mpg_annotator.cli import main

if __name__ == "__main__":
    main()
