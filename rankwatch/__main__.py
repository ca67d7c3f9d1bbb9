"""`python -m rankwatch` is the `rankwatch` command."""

import sys

from rankwatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
