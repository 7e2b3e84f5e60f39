"""The jobs that scripts/soak.py runs, and their steps."""
