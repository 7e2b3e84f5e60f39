"""The programs behind `shmem-demo`. Each checks its own result."""
