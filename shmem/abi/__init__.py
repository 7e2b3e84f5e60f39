"""Every struct and constant that compiled code reads."""
