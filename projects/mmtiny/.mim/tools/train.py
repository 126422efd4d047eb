"""The script that `mim train mmtiny` runs."""

import sys

from mmtiny.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
