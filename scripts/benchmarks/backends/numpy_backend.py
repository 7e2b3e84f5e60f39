"""The local kernels' work in NumPy."""

from contextlib import ExitStack

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.library import ShmemGroup
from shmem.bench.timing import Case

from .local_data import LocalData


class Backend(ShmemGroup):
    def make_local_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = LocalData(measurement, np.empty)
        return data.make_case(*data.bind_numpy())
