"""The bootstrap, in which the processes of a job connect and map one segment."""
