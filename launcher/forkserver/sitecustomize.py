"""The fork server: it imports what every PE needs, and forks the PEs.

The server runs the PEs' own command with this directory first on PYTHONPATH, so Python imports this
file at startup. Each child returns from that import, and the interpreter then runs the program
normally. `__main__`, tracebacks and the exit sequence are therefore unchanged.

The server sends the children's pids to the reaper and exits, which reparents them to the reaper.
They block until the reaper has registered them.
"""

import atexit
import builtins
import gc
import importlib
import io
import marshal
import os
import signal
import sys
import threading
import weakref


def _preload_modules(modules: list[str]) -> bool:
    """Import the runtime and `modules`. Return False if the process is then unsafe to fork."""
    gc.disable()
    try:
        # `init` loads the API. The runtime imports the other modules at its first call.
        from shmem import init  # noqa: F401
        from shmem.bootstrap import client  # noqa: F401
        from shmem.jit import reduce_loop  # noqa: F401
        from shmem.jit.library import get_core
        from shmem.jit.loader import warm_up
        from shmem.system import cgroup, topology

        for name in modules:
            importlib.import_module(name)
        warm_up(get_core)
        _keep_subclass_tables()
        # These calls cache what they read from the kernel.
        topology.read_cache_topology()
        for controller in ("cpu", "memory"):
            cgroup.list_directories(controller)
    except Exception as error:
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "shmem":
            raise  # a stale name here would otherwise only make every start slower
        return False  # each PE raises the error again, with the program's own traceback
    finally:
        gc.freeze()
        gc.enable()
    return threading.active_count() == 1 and "numpy.random" not in sys.modules


def _keep_alive(value: object) -> None:
    """Leak `value`. Freeing the server's objects in a PE would first copy their pages."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _keep_subclass_tables() -> None:
    """Leak the weak references to all classes, which each PE's exit would free one by one."""
    classes: list[type] = [object]
    for cls in classes:  # the loop appends to it
        classes += type.__subclasses__(cls)
    _keep_alive(list(map(weakref.ref, classes)))


class _TeardownShortcut:
    """Withdraws `names` from `sys.modules` just before the interpreter clears all modules.

    The interpreter begins that step by resetting `builtins._`, after the last exit handler.
    """

    def __init__(self, names: set[str]) -> None:
        self._names = names - {"sys", "builtins", "__main__"}
        self._removed: list[object] = []
        _keep_alive(self._removed)

    def __del__(self) -> None:
        if sys.is_finalizing():
            self._removed += [sys.modules.pop(name, None) for name in self._names]


def _prepare_teardown(preloaded: set[str]) -> None:
    """Exclude the server's objects from the teardown, unless the program's may need finalization.

    Freeing them takes longer than a PE's start, but they can keep an unflushed file alive.
    """
    from shmem.system import exit_hooks

    # The `__del__` methods of these modules only release memory, or are called by `atexit`.
    exempt_modules = ("llvmlite.", exit_hooks.__name__)
    libraries = {name.partition(".")[0] for name in sys.modules.copy()} - preloaded
    if libraries - sys.stdlib_module_names or any(
        hasattr(cls, "__del__") and not cls.__module__.startswith(exempt_modules)
        for cls in set(map(type, gc.get_objects()))
    ):
        gc.unfreeze()
    else:
        vars(builtins)["_"] = _TeardownShortcut(preloaded)


def _fork_pes(count: int, reaper_fd: int) -> int:
    """Fork `count` PEs and exit. Return only in the children, with each child's index."""
    pids = []
    sys.stdout.flush()
    for index in range(count):
        if not (pid := os.fork()):
            return index
        pids.append(pid)
    os.write(reaper_fd, marshal.dumps(pids))
    os._exit(0)


def _wait_for_reaper(reaper_fd: int, reaper_pid: int) -> None:
    from shmem.system import linux

    is_registered = os.read(reaper_fd, 1)
    linux.set_parent_death_signal(signal.SIGKILL)
    if not is_registered or os.getppid() != reaper_pid:
        os._exit(1)
    os.close(reaper_fd)


def _reset_process_state() -> None:
    """Reinitialize the interpreter state that `fork` inherits from the server."""
    import multiprocessing

    from shmem.system.failure_report import replace_default_excepthook

    replace_default_excepthook()  # as `import shmem` does in a PE
    multiprocessing.current_process().authkey = os.urandom(32)
    # The inherited object caches whether the server's stdin was seekable or a terminal.
    old = sys.stdin
    assert isinstance(old, io.TextIOWrapper)
    raw = io.FileIO(0, closefd=False)
    raw.name = old.name
    line_buffering = raw.isatty() and not old.write_through
    new = io.TextIOWrapper(
        io.BufferedReader(raw), old.encoding, old.errors, "\n", line_buffering, old.write_through
    )
    vars(new)["mode"] = old.mode
    vars(sys).update(stdin=new, __stdin__=new)


def _run_fork_server() -> None:
    del os.environ["PYTHONPATH"]
    reaper_fd, commands_fd, *streams = map(int, os.environ.pop("SHMEMRUN_SERVER_FDS").split())
    with open(commands_fd, "rb") as file:
        modules, commands = marshal.load(file)
    preloaded: set[str] = set()
    atexit.register(_prepare_teardown, preloaded)  # before any other, so that it runs last
    can_fork = _preload_modules(modules)
    preloaded.update(sys.modules)
    if "shmem.mpi4py" in preloaded:  # the alias gives these modules a second name
        preloaded.add("mpi4py")
    _keep_alive((commands, streams, sys.path_importer_cache.copy()))

    reaper_pid = os.getppid()
    index = _fork_pes(len(commands), reaper_fd)
    # The child prepares itself while the server forks the others.
    argv, executable, environment, _, cpus = marshal.loads(commands[index])
    for stream_fd in range(3):
        os.dup2(streams[3 * index + stream_fd], stream_fd)
    for fd in streams:
        os.close(fd)
    if cpus:
        os.sched_setaffinity(0, cpus)
    if can_fork:
        # Keep variables that interpreter startup has changed, such as LC_CTYPE.
        os.environ.update(
            {name: environment[name] for name in environment if name not in os.environ}
        )
        sys.argv[1:] = argv[len(sys.orig_argv) - len(sys.argv) + 1 :]
        sys.orig_argv[:] = argv
        _reset_process_state()
    _wait_for_reaper(reaper_fd, reaper_pid)
    if not can_fork:
        os.execve(executable, argv, environment)
    gc.freeze()


if __name__ == "sitecustomize":
    _directory = os.path.dirname(__file__)
    try:
        sys.path.remove(_directory)
        del sys.path_importer_cache[_directory]
        if os.environ.get("PYTHONPATH", "").startswith(_directory):  # not in a PE's subinterpreter
            _run_fork_server()
    except BaseException:
        try:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)  # otherwise Python would run the program in the server
    # Import the `sitecustomize` that this module shadows. If none exists, `site` ignores the error.
    del sys.modules[__name__]
    importlib.import_module(__name__)
