#!/usr/bin/env bash
# Installs the checkout into .venv and runs the tests. Arguments go to pytest, which runs in the
# root of the checkout. `-n 0` runs one test at a time.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv test
cd "$root"
# Many tests wait for a timeout, so one worker more than cores keeps the cores busy.
exec python -P -m pytest -n $(($(nproc) + 1)) --maxprocesses 4 --dist worksteal "$@"
