"""Prepared collectives: the queue, its handles and their rounds."""
