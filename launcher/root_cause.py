"""Root-cause selection: which of several PE failures is reported, and how long to wait for it."""

from shmem.system.failure_report import FailureReport

# After a failure, the other PEs have this long to detect it, raise and report their tracebacks.
_FAILURE_TIMEOUT_SECONDS = 1.5
# A PE that calls sys.exit(3) may exit long after the secondary failures of its peers.
_ROOT_CAUSE_TIMEOUT_SECONDS = 5.0


def make_report(pe: int, timestamp: float, message: str) -> FailureReport:
    """Return a primary failure report for a PE that crashed or timed out without sending one."""
    return FailureReport(pe, timestamp, False, message, message)


def get_sort_key(report: FailureReport) -> tuple[bool, float, int]:
    """Return a key that is smallest for the root cause: the earliest primary failure, if any."""
    return report.is_secondary, report.timestamp, report.pe


def get_deadline(root_cause: FailureReport, start_time: float) -> float:
    """Return when to stop waiting for the remaining PEs, given the `root_cause` known so far."""
    seconds = _ROOT_CAUSE_TIMEOUT_SECONDS if root_cause.is_secondary else _FAILURE_TIMEOUT_SECONDS
    return start_time + seconds
