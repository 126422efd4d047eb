"""Runs `mmtiny train`, for compatibility with MMDetection's tools/train.py."""

import sys

from mmtiny.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
