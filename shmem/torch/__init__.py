"""The `torch.distributed` backend "shmem". Torch imports this package through an entry point."""

from shmem.torch.backend import ProcessGroupShmem
from shmem.torch.registration import register_backend
from shmem.torch.tensors import empty, free, zeros

__all__ = ["ProcessGroupShmem", "empty", "free", "zeros"]

register_backend()
