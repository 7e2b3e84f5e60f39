"""Dispatch and combine for mixtures of experts."""
