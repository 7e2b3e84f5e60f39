"""The compiled RMA primitives. They are loaded at first use, apart from the core."""

from collections.abc import Callable
from functools import cache
from typing import Any

from shmem.jit.library import Library


class RmaLibrary(Library):
    """See `native.rma` for the arguments of the functions that programs call."""

    move: int
    update: int
    try_update: int
    notify: int
    search: int
    try_lock_operation: int
    poll_lock_ticket: int
    enter_call_site: int
    run_rma: Callable[..., Any]
    apply: Callable[..., int]


@cache
def get_rma_library() -> RmaLibrary:
    return RmaLibrary("rma", ["locks", "call_sites"])
