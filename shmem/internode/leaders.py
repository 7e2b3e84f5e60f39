"""Communication among the leaders of a communicator: its first member on each host.

Every call opens with the exchange of `native.leaders`, which compares signatures and carries small
data. Larger data then moves in MPI's non-blocking collectives, whose arguments are known to match.
"""

import ctypes
import mmap
import os
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from shmem.abi.layout import CACHE_LINE, SyncHeader
from shmem.abi.mpi import Exchange, ExchangeStage
from shmem.abi.signature import describe_call, describe_mismatch
from shmem.internode.active_messages import sleep_with_backoff
from shmem.internode.eager import EagerChannel
from shmem.internode.proxy import WAIT_CHECK_SECONDS
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.wait_monitor import PendingWait
from shmem.system.errors import MismatchError
from shmem.system.settings import MAX_PES

BULK_BYTES = 2 << 20  # of all hosts' blocks in one step
_PADDING_BYTES = 2 * MAX_PES * CACHE_LINE  # for each block's header and alignment
_BUSY_POLL_SECONDS = 0.02
_MIN_TAG_LIMIT = 32767  # that MPI guarantees


class LeaderNetwork:
    """The leader groups of a job, and what MPI must still complete when the job has failed."""

    def __init__(self, mpi: Any, communicator: Any, eager: EagerChannel) -> None:
        """Collective over `communicator`."""
        self.mpi, self.communicator, self.eager = mpi, communicator.Dup(), eager
        self.groups: dict[int, LeaderGroup] = {}  # by the address of this PE's CommHeader
        self._discarded: list[Any] = []  # the requests that receive unmatched messages

    def drain(self) -> bool:
        """Discard unmatched messages, and return whether all of this PE's requests are complete."""
        status = self.mpi.Status()
        while message := self.communicator.Improbe(status=status):
            self._discarded.append(message.Irecv(bytearray(status.Get_count())))
        are_complete = [group.test_requests() for group in self.groups.values()]
        return self.mpi.Request.Testall(self._discarded) and all(are_complete)

    def free(self) -> None:
        for group in self.groups.values():
            group.free()
        self.communicator.Free()


class LeaderGroup:
    """One member's view of the hosts of `comm`. Only a leader calls the methods that use MPI."""

    def __init__(
        self,
        job: Job,
        network: LeaderNetwork,
        comm: Communicator,
        hosts: Sequence[int],
        host_comm: Communicator | None,
    ) -> None:
        """`hosts` is by PE. `host_comm` is None if no other member is on this host."""
        self._job, self._network, self._comm, self.host_comm = job, network, comm, host_comm
        ranks_by_host = defaultdict(list)
        for rank, pe in enumerate(comm.members):
            ranks_by_host[hosts[pe]].append(rank)
        self.hosts: list[list[int]] = list(ranks_by_host.values())  # the ranks on each host
        self.index = list(ranks_by_host).index(hosts[job.pe])
        self.is_leader = comm.rank == self.hosts[self.index][0]

        # The exchange numbers hosts from this one. A tag names the sender's communicator buffers.
        ranks = [host[0] for host in self.hosts[self.index :] + self.hosts[: self.index]]
        self._pes = array("q", [comm.members[rank] for rank in ranks])
        self._tags = array("q", map(self._get_tag, ranks))
        # A block of a mismatched call may be the largest, and follow this call's largest.
        mapping = mmap.mmap(-1, 2 * (BULK_BYTES + _PADDING_BYTES), mmap.MAP_PRIVATE)
        buffer = np.frombuffer(mapping, np.uint8)
        self._header = SyncHeader.from_buffer(buffer)
        self.blocks = buffer[ctypes.sizeof(SyncHeader) :]
        self._exchange = Exchange(
            eager=network.eager.address,
            communicator=network.communicator.handle,
            comm=comm.address,
            host_comm=host_comm.address if host_comm else 0,
            buffer=buffer.ctypes.data,
            capacity=buffer.size,
            n_hosts=len(ranks),
            pes=self._pes.buffer_info()[0],
            tags=self._tags.buffer_info()[0],
            send_request=network.mpi.REQUEST_NULL.handle,
            receive_request=network.mpi.REQUEST_NULL.handle,
        )
        self.exchange_address = ctypes.addressof(self._exchange)
        self._mpi_comm: Future[Any] | None = None  # of the leaders, made for the first large call
        self._request = network.mpi.Request()
        self._reported_progress = self._get_progress()

    def locate(self, rank: int) -> tuple[int, int]:
        """Return the index of the host of `rank`, and its index among that host's members."""
        host = next(index for index, ranks in enumerate(self.hosts) if rank in ranks)
        return host, self.hosts[host].index(rank)

    def _get_tag(self, rank: int) -> int:
        job, comm = self._job, self._comm
        arena = job.segment.address + job.layout.arena(comm.members[rank])
        return (comm.comm_headers[rank] - arena) // job.tuning.comm_bytes

    def _get_progress(self) -> tuple[int, bytes]:
        return self._comm.state.sequence, bytes(self._exchange)

    def report_receivers(self, on_receiver: Callable[[int], None]) -> None:
        """Call `on_receiver` for each PE that an exchange may have sent to since the last call."""
        if self.is_leader and (progress := self._get_progress()) != self._reported_progress:
            for round_index in range((len(self._pes) - 1).bit_length()):
                on_receiver(self._pes[-(1 << round_index)])
            self._reported_progress = progress

    def finish_exchange(self) -> None:
        """Continue an exchange that compiled code has started."""
        exchange, eager = self._exchange, self._network.eager
        while exchange.stage != ExchangeStage.DONE:
            if exchange.stage == ExchangeStage.MISMATCH:
                other = SyncHeader.from_address(
                    exchange.buffer + exchange.distance * exchange.stride
                )
                peer = self._pes[exchange.distance]
                self._job.fail(
                    MismatchError(describe_mismatch(self._job.pe, self._header, peer, other))
                )
            position = exchange.distance, exchange.stage

            def has_advanced(position: tuple[int, int] = position) -> bool:
                eager.progress_exchange(self.exchange_address, 0)
                eager.raise_error()
                return (exchange.distance, exchange.stage) != position

            # A matched message is on its way, so its receiver needs no PE to act.
            needed_pes = {
                ExchangeStage.MATCH: [self._pes[exchange.distance]],
                ExchangeStage.COMPLETE_SEND: [self._pes[-exchange.distance]],
            }
            self._wait_until(has_advanced, needed_pes.get(exchange.stage))

    def _wait_until(self, is_done: Callable[[], bool], needed_pes: list[int] | None = None) -> None:
        """Poll `is_done`. Without `needed_pes`, the deadlock detector counts this PE as running."""
        job, is_over = self._job, False
        if is_done():
            return
        started = checked_at = time.monotonic()
        wait = None
        try:
            while not is_done():
                now = time.monotonic()
                if now - checked_at > WAIT_CHECK_SECONDS:
                    checked_at = now
                    call = describe_call(self._header.call, self._header.count)
                    wait = wait or PendingWait(
                        call, lambda: needed_pes, lambda: is_over, self._comm.timeout, started
                    )
                    self._check_remote_headers()
                    job.check_during_call()
                    (job.monitor.check_wait if needed_pes else job.monitor.check_timeout)(wait)
                if needed_pes and now - started > _BUSY_POLL_SECONDS:
                    sleep_with_backoff(now - started)
                else:
                    os.sched_yield()
        finally:
            is_over = True

    def _check_remote_headers(self) -> None:
        """Fail if a remote member sent a sync header for this call, as only staged calls do."""
        comm = self._comm
        for rank, pe in enumerate(comm.members):
            is_remote = pe not in self._job.local_pes
            if is_remote and comm._get_latest_header(rank).sequence_number == comm.state.sequence:
                self._job.fail(MismatchError(comm.describe_mismatch_with(rank)))

    def allgather(self, stride: int) -> None:
        """Fill `blocks` with each host's block, in place."""
        blocks = self.blocks[: len(self.hosts) * stride]
        self._complete(self._get_mpi_comm().Iallgather(self._network.mpi.IN_PLACE, blocks))

    def alltoall(self, stride: int) -> None:
        """Send the blocks at the start of `blocks`, and receive as many after them."""
        nbytes = len(self.hosts) * stride
        blocks, received = self.blocks[:nbytes], self.blocks[nbytes : 2 * nbytes]
        self._complete(self._get_mpi_comm().Ialltoall(blocks, received))

    def transpose_rows(self, host_size: int, nbytes: int) -> None:
        """Replace each local member's row of fragments for all members with its row from all."""
        n_hosts, stride = len(self.hosts), host_size**2 * nbytes
        first, second = self.blocks[: 2 * n_hosts * stride].reshape(2, n_hosts * stride)
        by_member = host_size, n_hosts, host_size, nbytes
        by_host = n_hosts, host_size, host_size, nbytes
        # NumPy buffers the overlapping assignment. Its order is: host, receiver, sender.
        first.reshape(by_host)[...] = first.reshape(by_member).transpose(1, 2, 0, 3)
        self.alltoall(stride)
        first.reshape(by_member)[...] = second.reshape(by_host).swapaxes(0, 1)

    def gather(self, root_host: int, stride: int) -> None:
        self._complete(self._get_mpi_comm().Igather(*self._split(root_host, stride), root_host))

    def scatter(self, root_host: int, stride: int) -> None:
        own_block, blocks = self._split(root_host, stride)
        self._complete(self._get_mpi_comm().Iscatter(blocks, own_block, root_host))

    def _split(self, root_host: int, stride: int) -> tuple[Any, Any]:
        """Return the arguments for this host's block and for all blocks, of a call in place."""
        if self.index == root_host:
            return self._network.mpi.IN_PLACE, self.blocks[: len(self.hosts) * stride]
        return self.blocks[self.index * stride :][:stride], None

    def broadcast(self, nbytes: int, root_host: int) -> None:
        self._complete(self._get_mpi_comm().Ibcast(self.blocks[:nbytes], root_host))

    def _complete(self, request: Any) -> None:
        self._request = request
        self._wait_until(request.Test)

    def _get_mpi_comm(self) -> Any:
        if self._mpi_comm is None:  # MPI_Comm_create_group blocks, and cannot be interrupted
            self._mpi_comm = Future()
            threading.Thread(
                target=self._create_mpi_comm, name="shmem-mpi-comm", daemon=True
            ).start()
            self._wait_until(self._mpi_comm.done)
        return self._mpi_comm.result()

    def _create_mpi_comm(self) -> None:
        assert self._mpi_comm
        parent, comm = self._network.communicator, self._comm
        all_pes = parent.Get_group()
        leaders = all_pes.Incl([comm.members[host[0]] for host in self.hosts])
        try:
            self._mpi_comm.set_result(parent.Create_group(leaders, comm.name % _MIN_TAG_LIMIT))
        except Exception as error:
            self._mpi_comm.set_exception(error)
        leaders.Free()
        all_pes.Free()

    def test_requests(self) -> bool:
        """Return whether MPI has completed all that an interrupted call left to it."""
        exchange = self._exchange
        for field in ("send_request", "receive_request"):
            request = self._network.mpi.Request.fromhandle(getattr(exchange, field))
            if not request.Test():
                return False
            setattr(exchange, field, request.handle)
        return self._request.Test() and (not self._mpi_comm or self._mpi_comm.done())

    def free(self) -> None:
        if self._mpi_comm and not self._mpi_comm.exception():
            self._mpi_comm.result().Free()
