"""An OpenSHMEM-style collectives runtime for Python on shared memory."""

import os as _os

from shmem.system.version import __version__ as __version__
lazy from shmem.mpi4py import MPI as MPI

TYPE_CHECKING = False  # not that of `typing`, whose import would delay every job's reaper

# ruff: noqa: F405
__all__ = [
    "AMO", "AMO_ADD", "AMO_AND", "AMO_INC", "AMO_OR", "AMO_SET", "AMO_XOR", "CMP", "CMP_EQ",
    "CMP_GE", "CMP_GT", "CMP_LE", "CMP_LT", "CMP_NE", "CTX", "CTX_DEFAULT", "CTX_INVALID",
    "CTX_NOSTORE", "CTX_PRIVATE", "CTX_SERIALIZED", "CTX_SESSION_BATCH", "MAJOR_VERSION", "MALLOC",
    "MALLOC_ATOMICS_REMOTE", "MALLOC_SIGNAL_REMOTE", "MINOR_VERSION", "OP", "OP_AND", "OP_MAX",
    "OP_MIN", "OP_OR", "OP_PROD", "OP_SUM", "OP_XOR", "SESSION", "SIGNAL", "SIGNAL_ADD",
    "SIGNAL_SET", "TEAM_INVALID", "TEAM_SHARED", "TEAM_WORLD", "THREAD", "THREAD_FUNNELED",
    "THREAD_MULTIPLE", "THREAD_SERIALIZED", "THREAD_SINGLE", "VENDOR_STRING", "BootstrapError",
    "CaptureError", "CommQueue", "Ctx", "DeadlockError", "Event", "Graph", "Handle", "HeapError",
    "Lock", "MessageInfo", "MismatchError", "PeerError", "ProfRecord", "Repeater", "Request",
    "ShmemError", "Stream", "Team", "Temporary", "WaitTimeoutError", "addr_accessible", "allgather",
    "allgather_object", "alloc", "allreduce", "allreduce_value", "alltoall", "alltoall_object",
    "alltoalls", "alltoallv", "and_reduce", "array", "as_array", "atomic_add", "atomic_and",
    "atomic_compare_swap", "atomic_compare_swap_nbi", "atomic_fetch", "atomic_fetch_add",
    "atomic_fetch_add_nbi", "atomic_fetch_and", "atomic_fetch_and_nbi", "atomic_fetch_inc",
    "atomic_fetch_inc_nbi", "atomic_fetch_nbi", "atomic_fetch_op", "atomic_fetch_op_nbi",
    "atomic_fetch_or", "atomic_fetch_or_nbi", "atomic_fetch_xor", "atomic_fetch_xor_nbi",
    "atomic_inc", "atomic_op", "atomic_or", "atomic_set", "atomic_swap", "atomic_swap_nbi",
    "atomic_xor", "barrier", "barrier_all", "bfloat16_to_float32", "block_range", "broadcast",
    "broadcast_object", "can_run_now", "capture", "clear_lock", "collect", "collective_call",
    "copy", "count_rejection", "del_array", "del_lock", "del_signal", "empty", "fcollect", "fence",
    "finalize", "float16_to_float32", "float32_to_bfloat16", "float32_to_float16", "free",
    "fromalloc", "full", "g", "gather", "gather_object", "gatherv", "get", "get_nbi",
    "get_unique_id", "global_exit", "host_call", "ibget", "ibput", "iget", "info_get_name",
    "info_get_version", "init", "init_thread", "iprobe", "iput", "irecv", "is_capturing", "isend",
    "kernel", "layout_cache", "max_reduce", "may_overlap", "min_reduce", "my_pe", "n_pes",
    "new_array", "new_lock", "new_signal", "ones", "or_reduce", "p", "pcontrol", "pe_accessible",
    "pe_quiet", "peers", "probe", "prod_reduce", "prof_frame", "prof_records", "profile", "ptr",
    "put", "put_nbi", "put_signal", "put_signal_nbi", "query_initialized", "query_thread", "quiet",
    "realloc", "recv", "recv_object", "reduce", "reduce_scatter", "reduce_to", "reset_prof", "scan",
    "scatter", "scatter_object", "scatterv", "scratch", "send", "send_object", "sendrecv",
    "session_start", "session_stop", "set_lock", "show_prof", "signal_add", "signal_fetch",
    "signal_op", "signal_set", "signal_wait_until", "sum_exscan", "sum_inscan", "sum_reduce",
    "sync", "sync_all", "team_ptr", "test", "test_all", "test_all_vector", "test_any",
    "test_any_vector", "test_lock", "test_some", "test_some_vector", "wait_until", "wait_until_all",
    "wait_until_all_vector", "wait_until_any", "wait_until_any_vector", "wait_until_some",
    "wait_until_some_vector", "wraps_kernel", "write_prof_csv", "xor_reduce", "zeros",
]  # fmt: skip

# A program in the root of a checkout imports this directory, with kernels/ and launcher/ beside it.
_root = _os.path.dirname(__path__[0])
if _os.path.isfile(_os.path.join(_root, "pyproject.toml")):
    __path__.append(_root)

if "SHMEMRUN_REPORT" in _os.environ:  # shmemrun prints the equal tracebacks of its PEs once
    from shmem.system import failure_report as _failure_report

    _failure_report.replace_default_excepthook()

if TYPE_CHECKING:
    from shmem.api import *
else:

    def __getattr__(name: str) -> object:
        """Load the API on first use, so that the launcher and the pytest plugin need no NumPy."""
        if name not in (*__all__, "api", "kernels"):
            raise AttributeError(f"module 'shmem' has no attribute {name!r}")
        from importlib import import_module

        from shmem.system.interrupts import defer_signals

        with defer_signals():  # NumPy cannot be imported again after an interrupted import
            api = import_module("shmem.api")
        globals().update({public: getattr(api, public) for public in __all__})
        globals().update(api=api, kernels=import_module("shmem.kernels"))
        # CPython specializes the lookup of `shmem.name` only in a module without this hook. It
        # goes last: until every name is set, another thread or a retry after Ctrl-C needs it.
        globals().pop("__getattr__", None)
        return globals()[name]
