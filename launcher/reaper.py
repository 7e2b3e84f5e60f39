"""The parent process of the PEs, which terminates them when its owner exits.

A launcher that receives SIGKILL cannot clean up, and the kernel's parent-death signal reaches only
direct children. This process is a subreaper, so every process that a PE starts remains its
descendant, even after a double fork or `setsid`. When the owner exits or disconnects, it terminates
all descendants.

Owner and reaper exchange marshalled tuples over a packet socket:

    ("streams", pe) with descriptors: stdin, stdout, stderr
    ("spawn",) with a descriptor: the specification of the PE whose streams came last
    ("fork",) with descriptors: the specifications of a server and of all PEs not yet started
    ("signal", signum, whole_tree)
    <- (pe, return code, time of exit)
"""

import contextlib
import marshal
import os
import resource
import signal
import socket
import subprocess
import sys
import time

from shmem.system import linux
lazy from shmem.system import processes

PACKET_BYTES = 4096  # enough for the pids of the largest job
_MAX_FDS = 3
TERMINATE_TIMEOUT_SECONDS = 1.0
_RESOURCE_TRACKER_TIMEOUT_SECONDS = 5.0


def list_descendants_except_trackers() -> list[int]:
    """Omit the resource trackers of multiprocessing and joblib, which must outlive their clients.

    A tracker unlinks its clients' shared memory and semaphores when the last client has exited.
    """
    return [
        pid
        for pid in linux.list_descendants()
        if ".resource_tracker import main" not in processes.read_command_line(pid)
    ]


def send_signal(pids: list[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if signum == signal.SIGABRT:  # sent for the stack dump; suppress the core file
                resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
            os.kill(pid, signum)


class Reaper:
    def __init__(self, owner: socket.socket) -> None:
        self.owner = owner
        self.running: dict[int, list[int]] = {}  # the PE of each pid, or the PEs of a fork server
        self.servers: dict[int, socket.socket] = {}
        self.wakeup, wakeup_write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Signals sent to the whole process group or cgroup are handled by the PEs and the owner.
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, lambda *_: None)

    def serve(self, owner_pid: int) -> None:
        # A fork of the owner may hold the socket open, so watch the process too.
        if (owner_exit := linux.open_pidfd(owner_pid)) is None:
            return
        pes: list[int] = []
        streams: list[int] = []
        sources = self.owner, self.wakeup, owner_exit
        while owner_exit not in (ready := linux.wait_readable(sources)):
            self.reap()
            if self.owner.fileno() in ready:
                packet, fds, _, _ = socket.recv_fds(self.owner, PACKET_BYTES, _MAX_FDS)
                if not packet:
                    return
                match marshal.loads(packet):
                    case ("streams", pe):
                        pes, streams = [*pes, pe], streams + fds
                    case ("spawn" | "fork" as request,):
                        (self.spawn if request == "spawn" else self.spawn_server)(
                            pes, *fds, *streams
                        )
                        pes, streams = [], []
                    case ("signal", signum, whole_tree):
                        self.signal_processes(signum, whole_tree)

    def signal_processes(self, signum: int, whole_tree: bool) -> None:
        pids = dict.fromkeys(self.running)
        dumping_pids = set()  # and their descendants, whose stacks would interleave with theirs
        for pid in list_descendants_except_trackers() if whole_tree else ():  # parents first
            with contextlib.suppress(OSError):
                if signum == signal.SIGABRT:
                    if processes.read_status(pid).parent_pid in dumping_pids:
                        dumping_pids.add(pid)
                        continue
                    if processes.has_signal_handler(pid, signum):
                        dumping_pids.add(pid)
                pids[pid] = None
        send_signal(list(pids), signum)

    def spawn(self, pes: list[int], specification: int, *fds: int) -> int | None:
        stdin, stdout, stderr, *inherited = fds
        with open(specification, "rb") as file:
            argv, executable, environment, directory, cpus = marshal.load(file)
        if inherited:
            environment["SHMEMRUN_SERVER_FDS"] = " ".join(map(str, inherited))

        def prepare_child() -> None:
            linux.set_parent_death_signal(signal.SIGKILL)
            if cpus:
                os.sched_setaffinity(0, cpus)

        try:
            process = subprocess.Popen(
                argv,
                executable=executable,
                env=environment,
                cwd=directory,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=inherited,
                preexec_fn=prepare_child,  # safe: the reaper has one thread
            )
        except OSError as error:
            os.write(stderr, os.fsencode(f"cannot start {argv[0]}: {error.strerror}\n"))
            self.report_exit(pes, 127 if isinstance(error, FileNotFoundError) else 126)
            return None
        finally:
            for fd in fds:
                os.close(fd)
        process.returncode = 0  # or Popen would compete with `reap`
        self.running[process.pid] = pes
        return process.pid

    def spawn_server(self, pes: list[int], specification: int, commands: int, *fds: int) -> None:
        """Start a fork server, which represents `pes` and uses their first pipes until it forks."""
        channel, server_channel = socket.socketpair()
        streams = os.open(os.devnull, os.O_RDONLY), os.dup(fds[1]), os.dup(fds[2])
        if pid := self.spawn(pes, specification, *streams, server_channel.detach(), commands, *fds):
            self.servers[pid] = channel
        else:
            channel.close()

    def adopt_forked_pes(self, pes: list[int], channel: socket.socket, code: int) -> None:
        """Register the PEs of a server that has exited with `code`, and unblock them."""
        with channel:
            if code or not (pids := channel.recv(PACKET_BYTES)):
                self.report_exit(pes, code or 1)
                return
            self.running |= {pid: [pe] for pid, pe in zip(marshal.loads(pids), pes, strict=True)}
            with contextlib.suppress(ConnectionError):  # they were all killed
                channel.sendall(bytes(len(pes)))

    def report_exit(self, pes: list[int], code: int) -> None:
        with contextlib.suppress(ConnectionError):
            for pe in pes:
                self.owner.send(marshal.dumps((pe, code, time.monotonic())))

    def reap(self) -> bool:
        """Reap the children that have exited, and return whether any child remains."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup, 4096)
        try:
            while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = wait_result[0], os.waitstatus_to_exitcode(wait_result[1])
                pes = self.running.pop(pid, [])
                if pid in self.servers:
                    self.adopt_forked_pes(pes, self.servers.pop(pid), code)
                else:
                    self.report_exit(pes, code)
        except ChildProcessError:
            return False
        return True

    def wait_for_children(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.reap():
            if not linux.wait_readable([self.wakeup], deadline - time.monotonic()):
                return False
        return True

    def terminate_descendants(self) -> None:
        self.owner.shutdown(socket.SHUT_RDWR)
        while self.servers:  # their PEs exit without running the program
            self.servers.popitem()[1].close()
        if not self.reap():
            return
        send_signal(list(self.running), signal.SIGKILL)
        descendants = linux.list_descendants()
        send_signal(descendants, signal.SIGTERM)  # resource trackers ignore it
        send_signal(descendants, signal.SIGCONT)
        seconds = TERMINATE_TIMEOUT_SECONDS
        deadline = time.monotonic() + seconds + _RESOURCE_TRACKER_TIMEOUT_SECONDS
        while not self.wait_for_children(seconds):
            has_timed_out = time.monotonic() > deadline
            pids = linux.list_descendants() if has_timed_out else list_descendants_except_trackers()
            send_signal(pids, signal.SIGKILL)
            seconds = 0.05


def main() -> None:
    owner_fd, owner_pid = map(int, sys.argv[-2:])
    linux.become_subreaper()
    reaper = Reaper(socket.socket(fileno=owner_fd))
    try:
        with contextlib.suppress(ConnectionError):  # the owner has exited
            reaper.serve(owner_pid)
    finally:
        reaper.terminate_descendants()
    os._exit(0)  # the owner is waiting, and there is nothing to flush
