"""Capture, replay and the graph passes."""
