"""The slow path of every message call, and a communicator's state for the fast path."""

import ctypes
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.p2p import CHECKED, MPI_RULES, REMOTE, SENDS, CommInfo
from shmem.dispatch import EntryPoint
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.lifecycle import on_finalize, on_fork
from shmem.p2p.progress_thread import job_progress_thread
from shmem.p2p.request import Request

_MAX_TAG = (1 << 63) - 1


class Channel:
    """The messages of one communicator. `fields` are of its CommInfo, which is at `address`.

    A call's `specs` are the validated array, rank and tag of its send, then those of its receive.
    """

    def __init__(
        self,
        job: Job,
        comm: Communicator,
        mode: int = 0,
        dtype_codes: dict[np.dtype, int] | None = None,
        **fields: int,
    ) -> None:
        self.comm = comm
        self.endpoint = job_progress_thread.get(job).endpoint
        self._members = (ctypes.c_int64 * comm.size)(*comm.members)
        self._dtype_codes = {} if dtype_codes is None else dtype_codes
        self._info = CommInfo(
            endpoint=self.endpoint.address,
            context=comm.name,
            size=comm.size,
            members=ctypes.addressof(self._members),
            mode=mode if comm.shares_memory else mode | REMOTE,
            dtype_codes=id(self._dtype_codes),
            channel=id(self),
            **{"max_tag": _MAX_TAG} | fields,
        )
        self.address = ctypes.addressof(self._info)

    def transfer(self, mode: int, call: str, status: object, *specs: Any) -> Any:
        """Complete a blocking call, and return the result of `transfer_blocking`."""
        return self._start(self.endpoint.library.transfer_blocking, mode, call, status, specs)

    def post(self, mode: int, call: str, unpacking: object, *spec: Any) -> Request:
        """Start a send or a receive. The operations in `unpacking` run on its completion."""
        function = self.endpoint.library.transfer_nonblocking
        request: Request = self._start(function, mode, call, unpacking, spec)
        return request

    def _start(
        self, function: EntryPoint, mode: int, call: str, option: object, specs: tuple
    ) -> Any:
        """Call `function`, adding any missing dtype codes and request records."""
        endpoint, job = self.endpoint, self.endpoint.job
        while (result := function(self.address, mode | CHECKED, call, option, *specs)) is None:
            endpoint.poll_all()  # raises if the job has ended or failed
            is_native_send = mode & SENDS and not self._info.mode & MPI_RULES
            if is_native_send and job.has_finalized(pe := self.comm.members[specs[1]]):
                endpoint.fail_peer_finalized(pe, f"sends it a message with tag {specs[2]}")
            dtypes = {array.dtype for array in specs[::3] if isinstance(array, np.ndarray)}
            if missing := dtypes - self._dtype_codes.keys():
                self._dtype_codes |= {dtype: endpoint.dtypes.encode(dtype) for dtype in missing}
            else:
                endpoint.add_requests()
        return result


native_channels: dict[Communicator, Channel] = {}  # of the active job
on_finalize.append(native_channels.clear)
on_fork.append(native_channels.clear)


def get_channel(job: Job, comm: Communicator) -> Channel:
    """Return the channel of the native calls on `comm`, and enable their fast path."""
    job.check()
    if (channel := native_channels.get(comm)) is None:
        for old in list(native_channels):
            if old.closed:
                native_channels.pop(old, None)
        channel = native_channels.setdefault(comm, Channel(job, comm))
    if comm is job.world:
        dispatch.set_global("world_comm_info", channel.address)
    return channel
