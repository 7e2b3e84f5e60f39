"""The Python side of messages: memory allocation, blocking waits and error reports."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import addressof
from itertools import batched
from typing import Any, NoReturn

import numpy as np

from shmem import dispatch
from shmem.abi.layout import LINE_PAIR, WORD, PeState
from shmem.abi.p2p import (
    ANY_PE,
    ANY_TAG,
    BACKLOG_PAGES,
    CREDIT_PAGES,
    INITIAL_BUCKET_COUNT,
    MAX_LISTED_MESSAGES,
    MPI_RULES,
    OBJECT_DTYPE,
    PAGE_BYTES,
    RECEIVES,
    REMOTE,
    REQUEST_BYTES,
    SIZE_CLASS_COUNT,
    Command,
    CopyCosts,
    Directory,
    EndpointState,
    LinkedList,
    MatchTable,
    MessageStatus,
    PeerState,
    RequestState,
)
from shmem.job.job import Job, JobLocal
from shmem.job.lifecycle import on_finalize, on_fork
from shmem.p2p.dtype_codes import DtypeCodes
from shmem.program.executable import wait_for_cma_writes
from shmem.scheduling.serialization import raise_trim_threshold
from shmem.scheduling.wait import wait_for
from shmem.system.error_scope import call_on_error
from shmem.system.errors import MismatchError, PeerError

_MAX_FREE_PAGES = 16
_REQUEST_BATCH = 64
_FREE_PAGES, _FREE_REQUESTS = EndpointState.free_pages.offset, EndpointState.free_requests.offset
_open_states: list[EndpointState] = []


class _Payload:
    """The memory from malloc into which a long frame was received."""

    __slots__ = ("_address", "_nbytes")
    _free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))

    def __init__(self, address: int, nbytes: int) -> None:
        self._address, self._nbytes = address, nbytes

    def __buffer__(self, flags: int) -> memoryview:
        return ctypes.memoryview_at(self._address, self._nbytes)

    def __del__(self) -> None:
        self._free(self._address)


def _wrap_payload(endpoint: Endpoint, address: int, nbytes: int) -> np.ndarray:
    raise_trim_threshold(nbytes.bit_length())
    return np.frombuffer(_Payload(address, nbytes), np.uint8)


class Endpoint:
    """A job's message state. A request is the address of its RequestState, or 0 for none."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.library = dispatch.get_message_library()
        self.on_backlog: Callable[[], None] = lambda: None
        self.pending: set[Any] = set()  # the incomplete Requests, which keep their arrays alive
        self.unpacking_lock = threading.RLock()
        self.peers = (PeerState * job.n_pes)()
        self.costs = (CopyCosts * (2 * SIZE_CLASS_COUNT) * job.n_pes)()
        for pe, peer in enumerate(self.peers):
            peer.costs = addressof(self.costs[pe])
            peer.state, peer.is_remote = addressof(job.states[pe]), pe not in job.local_pes
        buckets = [(LinkedList * INITIAL_BUCKET_COUNT)() for _ in ("posted", "unexpected")]
        posted, unexpected = (MatchTable(addressof(each), INITIAL_BUCKET_COUNT) for each in buckets)
        self._unexpected = unexpected
        self._wait_callback = self._finish_call
        # This request never completes, so polling it makes progress on all messages.
        self._sentinel = RequestState()
        directory_bytes = LINE_PAIR + 2 * WORD * job.n_pes
        directory = self._allocate(directory_bytes)
        ctypes.memset(directory, 0, directory_bytes)
        Directory.from_address(directory).pid = os.getpid()
        self.dtypes = DtypeCodes(job, directory, self._allocate)
        self.state = EndpointState(
            directory=directory,
            peers=addressof(self.peers),
            posted=addressof(posted),
            unexpected=addressof(unexpected),
            min_shared_copy_bytes=job.tuning.one_way_cma,
            max_aging_pages=job.tuning.page_reuse // PAGE_BYTES,
            min_exchange_cma_bytes=job.tuning.message_cma,
            finish_call=id(self._wait_callback),
            abort=id(Endpoint.abort),
            owner=id(self),
            wrap_payload=id(_wrap_payload),
            pending=id(self.pending),
            status_type=id(MessageStatus),
        )
        self.address = addressof(self.state)
        _open_states.append(self.state)
        # At the limit, any receiver that frees a page lets a send to another PE proceed.
        job.monitor.depends_on_any_pe = lambda: self.state.pages_in_use >= BACKLOG_PAGES
        # Not at exit, when a daemon thread may still be in a call.
        weakref.finalize(self, _free_tables, self.state, posted, unexpected, buckets).atexit = False
        published = addressof(job.states[job.pe]) + PeState.messages.offset
        job.atomics.exchange(published, directory - job.segment.address)

    def run(self, command: Command, first: int = 0, second: int = 0) -> Any:
        return self.library.run_command(self.address, command, first, second)

    def _allocate(self, nbytes: int) -> int:
        arena = self.job.arena
        offset = arena.allocate(nbytes)
        try:
            arena.reserve(offset, nbytes)
        except BaseException:
            arena.free(offset)
            raise
        return self.job.segment.address + offset

    def add_requests(self) -> None:
        first = self._allocate(_REQUEST_BATCH * REQUEST_BYTES)
        for index in range(_REQUEST_BATCH):
            self.run(Command.PUSH_FREE, _FREE_REQUESTS, first + index * REQUEST_BYTES)

    def abort(self, error: BaseException) -> None:
        self.job.abort(error)
        wait_for_cma_writes(self.job)

    def poll(self, request: int, may_wait: bool = False) -> bool:
        """Make progress briefly, and return whether `request` is done."""
        while not self.run(Command.PROGRESS, request, may_wait):
            if not self._serve():
                return False
        return True

    def poll_all(self, may_wait: bool = False) -> None:
        self.poll(addressof(self._sentinel), may_wait)

    def _serve(self) -> bool:
        """Do what compiled code has asked for, and return whether there was anything."""
        job, state = self.job, self.state
        job.check()
        if state.mismatched_receive:
            job.fail(self._make_mismatch_error(RequestState.from_address(state.mismatched_receive)))
        if nbytes := state.failed_allocation_bytes:
            with call_on_error(self.abort):
                raise MemoryError(f"cannot allocate {nbytes} bytes for a message")
        needs_relay, needs_pages = state.needs_relay, state.needs_pages
        if needs_relay:
            self.relay_requests()
        if needs_pages:
            state.needs_pages = 0
            with call_on_error(self.abort):
                self.run(Command.PUSH_FREE, _FREE_PAGES, self._allocate(PAGE_BYTES))
                self.run(Command.PROGRESS, addressof(self._sentinel))
            if self.has_backlog:
                self.on_backlog()
        return bool(needs_relay or needs_pages)

    def relay_requests(self) -> None:
        """Pass on the requests whose peers are on other hosts."""
        raise NotImplementedError

    def poll_other_hosts(self, is_done: Callable[[], bool] | None = None) -> None:
        """Accept the packets from other hosts: once, or briefly until `is_done`."""

    @property
    def has_backlog(self) -> bool:
        """Whether there are pages to release, now or once they have been read."""
        pages = self.state.pages_in_use + self.state.free_page_count
        return bool(pages > _MAX_FREE_PAGES + CREDIT_PAGES * self.job.n_pes)

    def release_pages(self) -> None:
        while self.state.free_page_count > _MAX_FREE_PAGES:
            if page := self.run(Command.POP_FREE, _FREE_PAGES):
                offset = page - self.job.segment.address
                # The arena keeps the memory of short gaps, which the pages still in use leave.
                self.job.segment.release(offset, PAGE_BYTES)
                self.job.arena.free(offset)

    def _finish_call(self, call: str, send: int, receive: int) -> None:
        """Serve a compiled call, and complete its requests. A probe that polls passes none."""
        if not (self._serve() or send or receive):
            self.poll_other_hosts()
        self.wait(call, send)
        self.wait(call, receive)

    def wait(self, call: str, request: int) -> None:
        """Wait until `request` is done. Any progress restarts the wait, so it is not a deadlock."""
        if self.poll(request):
            return
        record = RequestState.from_address(request)
        if record.mode & REMOTE:
            self.poll_other_hosts(lambda: self.poll(request))
        while True:
            progress_count = self.state.progress_count
            if self.poll(request):
                return
            if progress_count == self.state.progress_count:
                comms = list(self.job.comms.values())  # without those of destroyed teams
                timeout = next(
                    (comm.timeout for comm in comms if comm.name == record.context), None
                )
                needs = None if record.pe == ANY_PE else [record.pe]
                description = self._describe_wait(call, record)
                self._sleep(description, needs, progress_count, request, timeout)
            if self.poll(request, may_wait=True):
                return

    def wait_until(self, call: str, is_done: Callable[[], bool]) -> None:
        """Wait until `is_done`, which tests some requests, returns True."""
        self.poll_other_hosts(is_done)
        while True:
            progress_count = self.state.progress_count
            if is_done():
                return
            if not self._serve():
                self._sleep(call, None, progress_count, addressof(self._sentinel))

    def _sleep(
        self, call: str, needs: Any, progress_count: int, request: int, timeout: Any = None
    ) -> None:
        arguments = self.library.has_progress, self.address, progress_count, request
        wait_for(self.job, call, needs, *arguments, timeout=timeout)

    def _describe_wait(self, call: str, record: RequestState) -> str:
        """Name the call, and the messages that a waiting receive has passed over."""
        description = f"{call}(tag={_format_tag(record.tag)})"
        if not (record.mode & RECEIVES and self._unexpected.record_count):
            return description
        entries = (ctypes.c_int64 * (3 * MAX_LISTED_MESSAGES))()
        count = self.run(Command.LIST_UNEXPECTED, record.pe, addressof(entries))
        other = " on another " + ("communicator" if record.mode & MPI_RULES else "team")
        queued = dict.fromkeys(
            f"tag {tag} from PE {pe}{other * (context != record.context)}"
            for pe, context, tag in batched(entries[: 3 * count], 3, strict=True)
        )
        suffix = ", ..." * (count == MAX_LISTED_MESSAGES)
        return f"{description} [queued: {', '.join(queued)}{suffix}]" if count else description

    def test(self, request: int) -> bool:
        """Return whether `request` is done, or raise if it can never complete."""
        record = RequestState.from_address(request)
        pe, progress_count = record.pe, self.state.progress_count
        had_finalized = pe >= 0 and self.job.has_finalized(pe)
        if record.mode & REMOTE:
            self.poll_other_hosts()
        if self.poll(request):
            return True
        is_mpi_receive = record.mode & MPI_RULES and record.mode & RECEIVES
        if had_finalized and self.state.progress_count == progress_count and not is_mpi_receive:
            self.fail_peer_finalized(
                pe, f"tests a request for it with tag {_format_tag(record.tag)}"
            )
        return False

    def fail_peer_finalized(self, pe: int, action: str) -> NoReturn:
        problem = f"PE {pe} finalized or exited while PE {self.job.pe} {action}"
        remedy = "A PE must send and receive its messages before it finalizes"
        self.job.fail(PeerError(f"{problem}. {remedy}."))

    def _make_mismatch_error(self, receive: RequestState) -> MismatchError:
        sent = self.dtypes.describe_elements(receive.nbytes, receive.sent_dtype, receive.pe)
        target = self.dtypes.describe_elements(receive.capacity, receive.dtype, self.job.pe)
        remedy = "A target needs the dtype of the message, and at least as many elements."
        if OBJECT_DTYPE in (receive.dtype, receive.sent_dtype):
            remedy = "Only recv_object receives what send_object sends."
        return MismatchError(
            f"PE {receive.pe} sent {sent} with tag {receive.tag}, but PE {self.job.pe} receives "
            f"into {target}. {remedy}"
        )


job_endpoint = JobLocal(lambda job: job.transport.select_messenger_class(Endpoint, job.world)(job))


def _format_tag(tag: int) -> str:
    return "any" if tag == ANY_TAG else str(tag)


def _free_tables(state: EndpointState, *referenced_memory: object) -> None:
    if not state.lock:  # a fork may have interrupted its holder
        dispatch.get_message_library().run_command(addressof(state), Command.FREE_TABLES, 0, 0)


def _close_endpoints() -> None:
    while _open_states:
        _open_states.pop().is_closed = True


on_finalize.append(_close_endpoints)
on_fork.append(_close_endpoints)
