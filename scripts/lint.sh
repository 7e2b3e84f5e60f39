#!/usr/bin/env bash
# Runs ruff, mypy and the import checks with the tools of the active environment.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cd "$root"
ruff check .
ruff format --check .

# mypy and import-linter need the tree as it is installed, with two directories inside the package.
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cp -r shmem "$tree/"
cp -r kernels launcher "$tree/shmem/"
cd "$tree"
mypy --config-file "$root/pyproject.toml" shmem
lint-imports --no-cache --no-logo "$root/pyproject.toml"
PYTHONPATH=. python "$root/scripts/check_import_cycles.py"
