"""The collectives, as functions that emit instructions."""
