"""Linux calls, settings, errors, signals and exit hooks."""
