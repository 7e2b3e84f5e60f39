"""The job of this process: its lifecycle, communicators and failure detection."""
