"""Runs `mmtiny test`, for compatibility with MMDetection's tools/test.py."""

import sys

from mmtiny.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
