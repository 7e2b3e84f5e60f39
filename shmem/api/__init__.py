"""The public API. `shmem.__all__` is the union of the `__all__` lists of these modules."""

from shmem.api.collectives import *
from shmem.api.extension import *
from shmem.api.graphs import *
from shmem.api.kernels import *
from shmem.api.lifecycle import *
from shmem.api.memory import *
from shmem.api.messages import *
from shmem.api.objects import *
from shmem.api.openshmem.atomics import *
from shmem.api.openshmem.collectives import *
from shmem.api.openshmem.constants import *
from shmem.api.openshmem.locks import *
from shmem.api.openshmem.queries import *
from shmem.api.openshmem.rma import *
from shmem.api.openshmem.signals import *
from shmem.api.openshmem.waits import *
from shmem.api.prepared import *
from shmem.api.profiling import *
from shmem.api.teams import *
