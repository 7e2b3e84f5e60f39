#!/usr/bin/env python3
"""Time shmem against the MPI libraries, and print ratios, lower bounds and target statuses.

Run it with a Python that has shmem installed. docs/performance.md describes the method.
"""

import sys

from benchmarks.cli import main

if __name__ == "__main__":
    sys.exit(main())
