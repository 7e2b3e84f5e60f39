"""The bootstrap over MPI. The PEs that share memory then run the bootstrap of a one-host job."""

import ctypes
import math
import os
import sys
import threading
import time
from itertools import product
from typing import Any, NamedTuple

from shmem.bootstrap import mpi4py_alias, session
from shmem.bootstrap.address import Address
from shmem.bootstrap.environment import RankInfo
from shmem.bootstrap.session import BootstrapRequest, BootstrapResult
from shmem.internode.connection import MpiConnection
from shmem.system import linux
from shmem.system.errors import BootstrapError, PeerError, ShmemError
from shmem.system.failure_report import MPI_FINALIZE_STAGE, MPI_INIT_STAGE, report_stage
from shmem.system.interrupts import defer_signals
from shmem.system.version import __version__

_POLL_SECONDS = 0.001
_mpi: Any = None
_connections: list[MpiConnection] = []
_pending_requests: list[Any] = []  # of bootstraps that some PE never joined
_owns_mpi = False  # whether shmem initialized MPI, and so must finalize it
_last_peer_infos: list[Any] = []  # by PE: a _PeerInfo or an exit reason


class _PeerInfo(NamedTuple):
    memory_domain: str  # equal for PEs that can share a segment
    settings: dict[str, object]  # must be equal for all
    pid: int
    secret: str
    owns_mpi: bool


def run_mpi_bootstrap(request: BootstrapRequest) -> tuple[BootstrapResult, MpiConnection]:
    rank_info, heap_size, segment_size, timeout, _ = request
    mpi = _mpi or _start_mpi(timeout)
    world = mpi.COMM_WORLD
    if (world.rank, world.size) != (rank_info.pe, rank_info.n_pes):
        raise BootstrapError(
            f"this is PE {rank_info.pe} of {rank_info.n_pes} for the launcher, but MPI rank "
            f"{world.rank} of {world.size}. Use the launcher of the MPI library that mpi4py loads."
        )
    _check_no_peer_exited()
    communicator = _duplicate_comm(world, timeout)
    settings = {"versions": __version__, "heap sizes": heap_size, "byte orders": sys.byteorder}
    secret = os.urandom(16).hex()
    domain = linux.get_memory_domain()
    own_info = _PeerInfo(domain, settings, os.getpid(), secret, _owns_mpi)
    _last_peer_infos[:] = peer_infos = communicator.allgather(own_info)
    _check_no_peer_exited()
    for (pe, info), name in product(enumerate(peer_infos), settings):
        if (value := info.settings[name]) != (expected := peer_infos[0].settings[name]):
            raise BootstrapError(f"{name} differ: PE {pe} has {value}, PE 0 has {expected}")

    local_pes = [pe for pe, info in enumerate(peer_infos) if info.memory_domain == domain]
    address = Address(f"shmem-{peer_infos[local_pes[0]].secret}", None)
    local_rank_info = RankInfo(local_pes.index(rank_info.pe), len(local_pes), address)
    local_request = BootstrapRequest(local_rank_info, heap_size, segment_size, timeout)
    error_message = None
    try:
        result = session.run_bootstrap(local_request)
    except ShmemError as error:
        error_message = f"on {os.uname().nodename}: {error}"
    if error_message := next(filter(None, communicator.allgather(error_message)), None):
        raise BootstrapError(error_message)

    leaders: dict[str, int] = {}
    hosts = [leaders.setdefault(info.memory_domain, pe) for pe, info in enumerate(peer_infos)]
    _connections[:] = [each for each in _connections if each.is_open]
    connection = MpiConnection(mpi, communicator, hosts, result.segment.address)
    _connections.append(connection)
    connection.eager.load_library()
    return result._replace(pids={pe: peer_infos[pe].pid for pe in local_pes}), connection


def join_as_proxy(exit_reason: str) -> None:
    """Join the bootstrap for a PE that exited before `init`, and send the peers `exit_reason`."""
    mpi = _start_mpi(math.inf)
    _broadcast_exit_reason(mpi, exit_reason)
    mpi.Finalize()


def _broadcast_exit_reason(mpi: Any, exit_reason: str) -> None:
    _duplicate_comm(mpi.COMM_WORLD, math.inf).allgather(exit_reason)


def _check_no_peer_exited() -> None:
    if exit_reason := next((info for info in _last_peer_infos if isinstance(info, str)), None):
        raise PeerError(exit_reason)


def _duplicate_comm(world: Any, timeout: float) -> Any:
    communicator, request = world.Idup()
    _pending_requests.append(request)
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            raise BootstrapError(_format_timeout_message(timeout))
        time.sleep(_POLL_SECONDS)
    _pending_requests.pop()
    return communicator


def _abort_at_exit(mpi: Any, status: int) -> None:
    """Have the launcher end all PEs: MPI_Finalize would wait for PEs that may never call it."""
    if status == 0:  # which mpi4py treats as no abort
        sys.stdout.flush()
        mpi.COMM_WORLD.Abort(0)
    mpi._set_abort_status(status)


def _init_mpi_with_timeout(mpi: Any, timeout: float) -> None:
    """End the process after `timeout`, since MPI_Init has no timeout and cannot be interrupted."""

    def exit_process() -> None:
        os.write(2, f"shmem: BootstrapError: {_format_timeout_message(timeout)}\n".encode())
        os._exit(1)

    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), exit_process)
    with defer_signals():  # a timer that is left running would end the process later
        timer.start()
        try:  # mpi4py's own call would hold the GIL and block the timer
            provided = ctypes.byref(ctypes.c_int())
            ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, provided)
        finally:
            timer.cancel()
            timer.join()
        for communicator in (mpi.COMM_SELF, mpi.COMM_WORLD):
            communicator.Set_errhandler(mpi.ERRORS_RETURN)  # as mpi4py does, to raise exceptions


def _format_timeout_message(timeout: float) -> str:
    return f"timed out after {timeout:g} s: some PE has exited, or has not yet called init"


def _start_mpi(timeout: float) -> Any:
    global _mpi, _owns_mpi
    try:
        with mpi4py_alias.suspended():
            import mpi4py

            if "mpi4py.MPI" not in sys.modules:
                mpi4py.rc(initialize=False, finalize=False)
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BootstrapError(
            f"this job spans hosts, which needs mpi4py and an MPI library ({error}). Install "
            "shmem's mpi extra on every host."
        ) from None
    report_stage(MPI_INIT_STAGE)
    if not MPI.Is_initialized():
        _owns_mpi = True
        _init_mpi_with_timeout(MPI, timeout)
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise BootstrapError("a job that spans hosts needs MPI at the level THREAD_MULTIPLE")

    def finalize_mpi() -> None:
        unclosed = next((each for each in _connections if not each.wait_until_closed()), None)
        report_stage(MPI_FINALIZE_STAGE)
        if unclosed:
            _abort_at_exit(MPI, unclosed.exit_status)
        elif _pending_requests:
            _abort_at_exit(MPI, 1)
        elif _owns_mpi:
            # Only if all PEs own MPI will each join another bootstrap, if only to report its exit.
            if {getattr(info, "owns_mpi", False) for info in _last_peer_infos} == {True}:
                reason = f"PE {MPI.COMM_WORLD.rank} has exited, so no new job can start"
                _broadcast_exit_reason(MPI, reason)
            MPI.Finalize()

    session.exit_callbacks.append(finalize_mpi)
    _mpi = MPI
    return MPI
