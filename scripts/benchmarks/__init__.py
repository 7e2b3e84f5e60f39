"""The implementation of `scripts/compare.py`.

A suite (`suites`) lists its measurements. The `runner` takes them, with one job per library, PE
count and round. Each PE of a job is a `worker`, which builds its cases with a module of `backends`.
The command line and the output call a suite a row, a case a cell, and the lower bound the floor.
"""
