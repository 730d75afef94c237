#!/usr/bin/env python3
"""Read a mount from many processes while its origin misbehaves and its daemon is killed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from stress_run.main import main

if __name__ == "__main__":
    sys.exit(main())
