"""Running one Hypothesis test on several PEs."""

import functools
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any

import pytest

from shmem.launcher.pool.worker import abort_active_job


def synchronize_hypothesis(test: Any, max_examples: int, patch: pytest.MonkeyPatch) -> None:
    """Make a Hypothesis test draw the same examples on every PE, and stop at the first failure."""
    from hypothesis import HealthCheck, Phase, errors, settings
    from hypothesis.internal.conjecture import providers

    original_settings = test._hypothesis_internal_use_settings
    suppressed_checks = HealthCheck.too_slow, HealthCheck.differing_executors
    synchronized_settings = settings(
        original_settings,
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],  # one PE cannot shrink without the others
        report_multiple_bugs=False,
        suppress_health_check=[*suppressed_checks, *original_settings.suppress_health_check],
    )
    patch.setattr(test, "_hypothesis_internal_use_settings", synchronized_settings)
    # Hypothesis also draws constants from the modules imported so far, which differ among PEs.
    patch.setattr(providers, "_get_local_constants", providers.Constants)
    # Its check for referrers cannot see the objects that a worker has frozen.
    warnings.filterwarnings("ignore", "It looks like `register_random`", errors.HypothesisWarning)

    example: Callable[..., object] = test.hypothesis.inner_test
    failures: list[tuple[Exception, TracebackType | None]] = []

    @functools.wraps(example)
    def run_until_failure(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if not failures:
            try:
                return example(*args, **kwargs)
            except errors.UnsatisfiedAssumption:
                raise
            except Exception as error:
                failures.append((error, error.__traceback__))
                abort_active_job(error)
        # Hypothesis reruns a failed example to print it, but the other PEs no longer take part.
        first_error, traceback = failures[0]
        raise first_error.with_traceback(traceback)

    patch.setattr(test.hypothesis, "inner_test", run_until_failure)
