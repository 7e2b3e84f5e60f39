"""The MPI transport between hosts."""
