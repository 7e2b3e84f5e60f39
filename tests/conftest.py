import signal
import sys
from pathlib import Path

import pytest

# pytest adds this directory, which would make `tests/torch` importable where torch is absent.
sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]

collect_ignore = ["programs"]


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="report skipped tests as failed")


def pytest_configure(config):
    for marker in (
        "multi_host(*counts): also run across hosts, in jobs with these numbers of PEs",
        "single_host(reason): exclude a test from its module's multi_host marker",
        "slow: left out of the default run, which must fit CI's time limit; select with -m slow",
    ):
        config.addinivalue_line("markers", marker)
    # A shell's background job ignores SIGINT, and nohup SIGHUP. Children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def fail_if_skipped(config, report):
    if config.getoption("forbid_skips") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--forbid-skips: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped(item.config, (yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped(collector.config, (yield))
