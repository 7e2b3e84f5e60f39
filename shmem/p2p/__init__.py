"""Point-to-point messages."""
