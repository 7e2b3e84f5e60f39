"""A context manager that passes an exception to a handler and lets it propagate."""

from functools import partial


class call_on_error(partial[object]):
    """Call `handler(*arguments, error)` if the block raises: `with call_on_error(job.abort):`.

    The constructor and `__enter__` are C code, so no Python frame opens a window for
    `KeyboardInterrupt` before the block. One raised in `__exit__` counts as raised after the block,
    so the block must include every statement that may not be skipped. A scope costs about 0.3 us;
    a fast path uses a bare `try` instead.
    """

    __slots__ = ()
    __enter__ = staticmethod(tuple)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self(error)
