"""One soak job. Its PEs are forked from a preloaded process, so they start quickly."""

import contextlib
import faulthandler
import gc
import glob
import multiprocessing
import os
import random
import signal
import threading
import time
import traceback
from multiprocessing.connection import Connection, wait
from types import FrameType
from unittest import mock

import shmem
from shmem.launcher.rendezvous import Rendezvous
from shmem.memory import shm_file
from shmem.memory.shm_file import SHM_DIRECTORY
from soak_jobs import edge_cases, steps
from soak_jobs.program_errors import EXPECTED_ERRORS

PROBLEM_KINDS = HANG, WRONG_RESULT, LEFTOVER = "hangs", "wrong results", "leftovers"
_NONFATAL_FAULTS = ("none", "delay", "stop")
_FATAL_FAULTS = ("kill", "interrupt", "raise", "leave")
_PROGRAM_ERRORS = {function.__name__: function for function in EXPECTED_ERRORS}
_PROGRAM_ERROR_RATE = 0.12
_STEP_TYPES = steps.STEP_TYPES + edge_cases.STEP_TYPES
_STEP_COUNT = 6
_BEFORE_INIT = -1

type Problem = tuple[str, str]


def warm_up() -> None:
    """Compile and import what the steps need."""
    import shmem.bootstrap.client

    shmem.init(0, 1)
    for function in _STEP_TYPES:
        for dtype in steps.DTYPES:
            step = steps.Step(0)
            step.size, step.dtype = 1100, dtype
            function(step)
    shmem.finalize()
    gc.collect()
    gc.freeze()


class SoakJob:
    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self.seed = seed
        self.n_pes = rng.choice((2, 2, 2, 3, 3, 4, 5, 8))
        self.steps = [(rng.choice(_STEP_TYPES), rng.getrandbits(32)) for _ in range(_STEP_COUNT)]
        self.fault = rng.choice((*_NONFATAL_FAULTS, *_FATAL_FAULTS, "kill"))
        self.faulty_pe = rng.randrange(self.n_pes)
        self.has_launcher = rng.random() < 0.5
        # Without a launcher, a PE that never joins is detected only at the bootstrap timeout.
        self.fault_step = rng.randrange(_BEFORE_INIT if self.has_launcher else 0, _STEP_COUNT)
        self.signal_delay = rng.uniform(0, 0.01)
        self.stall_seconds = rng.choice((0.002, 0.02, 0.06, 0.35))  # up to past two deadlock scans
        if rng.random() < _PROGRAM_ERROR_RATE:
            self.fault = rng.choice(list(_PROGRAM_ERRORS))
            self.fault_step = rng.randrange(_STEP_COUNT)
        self._is_interruptible = False

    def __str__(self) -> str:
        names = ", ".join(function.__name__ for function, _ in self.steps)
        fault = f"{self.fault} of PE {self.faulty_pe} at step {self.fault_step}"
        return f"seed {self.seed} ({self.n_pes} PEs; {names}; {fault})"

    def run(self, timeout: float) -> list[Problem]:
        descriptor_count = _count_descriptors()
        # A new job unlinks stale segments, which would hide the leftovers of a concurrent one.
        with mock.patch.object(shm_file, "_unlink_stale_files"):
            problems, pids = self._supervise(time.monotonic() + timeout)
        for pid in (*pids, os.getpid()):
            problems += [(LEFTOVER, path) for path in glob.glob(f"{SHM_DIRECTORY}/shmem-*-{pid}-*")]
        if _count_descriptors() > descriptor_count:
            problems.append((LEFTOVER, "the launcher kept descriptors"))
        return problems

    def _supervise(self, deadline: float) -> tuple[list[Problem], list[int]]:
        context = multiprocessing.get_context("fork")
        problems: list[Problem] = []
        with contextlib.ExitStack() as cleanup:
            pes = {}
            for pe in range(self.n_pes):
                channel, pe_channel = context.Pipe()
                process = context.Process(target=self._run_pe, args=(pe, pe_channel))
                with pe_channel:
                    process.start()
                for callback in (channel.close, process.close, process.join, process.kill):
                    cleanup.callback(callback)
                pes[channel] = pe, process
            pids = [process.pid or 0 for _, process in pes.values()]

            # Created after the forks, because it starts a thread.
            rendezvous = cleanup.enter_context(contextlib.closing(Rendezvous(self.n_pes)))
            environments = [rendezvous.make_environment(pe) for pe in range(self.n_pes)]
            for channel, environment in zip(pes, environments, strict=True):
                channel.send(environment)

            while pes and (ready := wait(list(pes), deadline - time.monotonic())):
                for channel in ready:
                    pe, process = pes[channel]
                    try:
                        message = channel.recv()
                    except EOFError:
                        del pes[channel]
                        process.join()
                        rendezvous.coordinator.notify_pe_exit(pe, "ended")
                        is_killed = (self.fault, self.faulty_pe) == ("kill", pe)
                        if process.exitcode not in (0, -signal.SIGKILL * is_killed):
                            problems.append(
                                (WRONG_RESULT, f"PE {pe} ended with {process.exitcode}")
                            )
                    else:
                        problems += [message] if message else self._send_fault_signal(pids[pe])
            for pe, process in pes.values():
                problems.append((HANG, f"PE {pe}; its stack is on stderr"))
                os.kill(pids[pe], signal.SIGABRT)
                process.join(1)
        return problems, pids

    def _send_fault_signal(self, pid: int) -> list[Problem]:
        time.sleep(self.signal_delay)
        signals = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "interrupt": signal.SIGINT}
        os.kill(pid, signals[self.fault])
        if self.fault == "stop":
            time.sleep(self.stall_seconds)
            os.kill(pid, signal.SIGCONT)
        return []

    # Everything below runs on a PE.

    def _run_pe(self, pe: int, channel: Connection) -> None:
        faulthandler.enable()
        signal.signal(signal.SIGINT, self._handle_interrupt)
        environment = channel.recv()
        descriptor_count = _count_descriptors()
        allowed: tuple[type[BaseException], ...] = ()
        if self.fault in _FATAL_FAULTS:
            allowed = (shmem.PeerError, KeyboardInterrupt, _InjectedError)
        elif self.fault in _PROGRAM_ERRORS:
            allowed = (EXPECTED_ERRORS[_PROGRAM_ERRORS[self.fault]],)
        for phase in (lambda: self._run_steps(pe, environment, channel), shmem.finalize):
            try:
                try:
                    self._is_interruptible = True
                    phase()
                finally:
                    self._is_interruptible = False
            except allowed:
                pass
            except BaseException:
                channel.send((WRONG_RESULT, f"PE {pe}: {traceback.format_exc()}"))
        shmem.finalize()  # the first may have been interrupted
        gc.collect()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            if thread.name.startswith("shmem") and thread.is_alive():
                thread.join(2)
                if thread.is_alive():
                    channel.send((LEFTOVER, f"PE {pe} kept the thread {thread.name}"))
        if self.fault in _NONFATAL_FAULTS and _count_descriptors() > descriptor_count:
            channel.send((LEFTOVER, f"PE {pe} kept descriptors"))

    def _handle_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._is_interruptible:
            raise KeyboardInterrupt

    def _run_steps(self, pe: int, environment: dict[str, str], channel: Connection) -> None:
        def inject_fault(index: int) -> None:
            if (pe, index) != (self.faulty_pe, self.fault_step) or self.fault == "none":
                return
            if self.fault == "delay":
                time.sleep(self.stall_seconds)
            elif self.fault == "leave" or (self.fault, index) == ("raise", _BEFORE_INIT):
                raise _InjectedError
            elif self.fault == "raise":
                with shmem.Stream() as stream:
                    shmem.host_call(_raise_injected_error, stream=stream)
            else:
                channel.send(None)

        if self.has_launcher:
            os.environ.update(environment)
            inject_fault(_BEFORE_INIT)
            shmem.init()
        else:
            # The reservation lets any process bind the port, as PE 0 does here.
            shmem.init(pe, self.n_pes, f"{environment['MASTER_ADDR']}:{environment['MASTER_PORT']}")
        for index, (function, seed) in enumerate(self.steps):
            if self.fault in _PROGRAM_ERRORS and index == self.fault_step:
                _PROGRAM_ERRORS[self.fault](steps.Step(seed), self.faulty_pe)
                raise steps.WrongResultError(f"{self.fault} raised no error")
            inject_fault(index)
            step = steps.Step(seed)
            function(step)
            step.free()


class _InjectedError(Exception):
    pass


def _raise_injected_error() -> None:
    raise _InjectedError


def _count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))
