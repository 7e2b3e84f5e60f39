"""Futures that depend on other futures."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


def _make_dependent(sources: list[Future[Any]]) -> Future[Any]:
    """Return a future whose completion or cancellation cancels `sources`."""

    def cancel_sources(future: Future[Any]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()
        for source in sources:
            source.cancel()

    dependent: Future[Any] = Future()
    dependent.add_done_callback(cancel_sources)
    return dependent


def collect(fs: Iterable[Future[Any]]) -> Future[Any]:
    """Return a future of the list of all results, or of the first exception or cancellation."""
    sources = list(fs)
    combined, remaining, lock = _make_dependent(sources), set(sources), threading.Lock()

    def add_result(source: Future[Any]) -> None:
        with suppress(InvalidStateError):  # `combined` is already done
            if source.cancelled():
                combined.cancel()
            elif (error := source.exception()) is not None:
                combined.set_exception(error)
            else:
                with lock:
                    remaining.remove(source)
                    is_last = not remaining
                if is_last:
                    combined.set_result([each.result() for each in sources])

    if not sources:
        combined.set_result([])
    for source in dict.fromkeys(sources):
        source.add_done_callback(add_result)
    return combined


def compose(
    future: Future[Any],
    resulthook: Callable[[Any], Any] | None = None,
    excepthook: Callable[[BaseException], Any] | None = None,
) -> Future[Any]:
    """Return a future of a hook's result. An exception that `excepthook` returns is raised."""
    composed = _make_dependent([future])

    def compute_result() -> Any:
        if (error := future.exception()) is None:
            return resulthook(future.result()) if resulthook else future.result()
        if isinstance(outcome := excepthook(error) if excepthook else error, BaseException):
            raise outcome
        return outcome

    def apply_hook(_: object) -> None:
        if future.cancelled():
            composed.cancel()
            return
        with suppress(InvalidStateError):  # `composed` was cancelled
            try:
                result = compute_result()
            except BaseException as error:
                composed.set_exception(error)
            else:
                composed.set_result(result)

    future.add_done_callback(apply_hook)
    return composed
