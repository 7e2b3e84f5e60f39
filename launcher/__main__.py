import sys

from shmem.launcher.cli import main

sys.exit(main())
