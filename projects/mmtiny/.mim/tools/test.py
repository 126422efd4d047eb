"""The script that `mim test mmtiny` runs."""

import sys

from mmtiny.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
