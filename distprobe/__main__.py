"""`python -m distprobe`: the `distprobe` command."""

import sys

from distprobe.cli import main

if __name__ == "__main__":
    sys.exit(main())
