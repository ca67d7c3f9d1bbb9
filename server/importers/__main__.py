"""The process that the server starts for one upload."""

import sys
from pathlib import Path

from rankwatch.server.importers.upload import main

if __name__ == "__main__":
    main(Path(sys.argv[1]))
