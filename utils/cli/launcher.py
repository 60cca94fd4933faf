"""The installed command. It runs detect.py as a script, which starts faster than importing it."""

import runpy


def main() -> None:
    runpy.run_module("lookonce.detect", run_name="__main__")
