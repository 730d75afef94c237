#!/usr/bin/env python3
"""Measure modelfs and its peers against a loopback Hub, and print the results as Markdown."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmark.cli import main

if __name__ == "__main__":
    sys.exit(main())
