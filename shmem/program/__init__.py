"""Building, encoding and disassembling programs for the executor."""
