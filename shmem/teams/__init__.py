"""Creating and destroying communicators."""
