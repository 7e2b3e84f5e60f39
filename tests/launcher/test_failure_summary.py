"""A failure of many PEs is one short report."""

import subprocess

from processes import SHMEM_IMPORTS, SHMEMRUN, read_line, run_shmemrun, start_process, write_program

from shmem.launcher.failure_summary import format_failures, format_stack_dumps
from shmem.system import user_frames
from shmem.system.failure_report import FailureReport


def test_mismatch_report_groups_pes_and_gives_each_source_line(tmp_path):
    source = """\
        values = np.ones(2)
        if shmem.my_pe() == 1:
            shmem.allreduce(values, values)
        else:
            shmem.allreduce(values[:1], values[:1])
    """
    program = write_program(tmp_path, source, prelude=SHMEM_IMPORTS)
    result = run_shmemrun("-n", 6, "--log-dir", tmp_path, program)
    assert result.returncode == 1
    assert f"\nPE 1 in allreduce() at {program}:6:\n" in result.stderr
    assert f"\nPEs 0, 2-5 in allreduce() at {program}:8:\n" in result.stderr
    assert result.stderr.count("File") == 2 and result.stderr.count("MismatchError") == 1
    assert "MismatchError" in (tmp_path / "pe4.stderr").read_text()


def test_uncaught_exception_is_printed_once_where_stderr_goes(tmp_path):
    source = """
        if os.environ["RANK"] == "2":
            sys.stderr = open(sys.argv[1], "w")
        raise KeyError("before import")
    """
    result = run_shmemrun("-n", 3, write_program(tmp_path, source), tmp_path / "log")
    assert "PEs 0, 1:\nTraceback" in result.stderr and result.stderr.count("KeyError:") == 1
    assert (tmp_path / "log").read_text().endswith("KeyError: 'before import'\n")


def test_uncaught_exception_of_pe_that_keeps_running_is_printed(tmp_path):
    source = "shmem.init()\nthreading.Thread(target=time.sleep, args=[100]).start()\n1 / 0"
    command = [*SHMEMRUN, "-n", 1, write_program(tmp_path, source, prelude=SHMEM_IMPORTS)]
    with start_process(command, stderr=subprocess.STDOUT) as job:
        assert read_line(job, end=b"ZeroDivisionError").startswith("Traceback")


def test_pool_worker_that_allocates_at_module_level_ends_job(tmp_path):
    source = """
        import multiprocessing
        data = shmem.zeros(4)
        if __name__ == "__main__" and shmem.my_pe() == 1:
            multiprocessing.Pool(1).map(abs, [-1])
    """
    result = run_shmemrun("-n", 2, write_program(tmp_path, source, prelude=SHMEM_IMPORTS))
    assert result.returncode == 143 and 'under `if __name__ == "__main__":`' in result.stderr


def test_format_failures_limits_messages_and_ends_with_root_cause():
    def make_report(pe, message, stack="stack\n", is_secondary=False):
        return FailureReport(pe, abs(pe - 3), is_secondary, message, message + "\n", stack)

    reports = [make_report(pe, f"bad {pe}") for pe in range(7)]
    reports += [make_report(7, "other", "elsewhere\n")]
    reports += [make_report(pe, "peer", is_secondary=True) for pe in range(8, 16)]
    assert format_failures(reports).splitlines() == [
        *("PEs 8-15: peer", "PE 7:", "elsewhere", "other", "PEs 0-6:", "stack"),
        "[PEs 0, 5, 6] other messages; --log-dir keeps them all",
        *(f"[PE {pe}] bad {pe}" for pe in (1, 4, 2, 3)),
    ]


def test_format_stack_dumps_hides_runtime_and_names_mpi_call():
    package = user_frames._PACKAGE
    dump = f"""Fatal Python error: Aborted

Thread 0x02 [shmem-peer-moni] (most recent call first):
  File "{package}/job/peer_monitor.py", line 47 in _monitor_peers

Current thread 0x01 [python] (most recent call first):
  File "{package}/api/collectives.py", line 5 in allreduce
  File "{package}/mpi4py/collectives.py", line 9 in Allreduce
  File "/caf\\xe9.py", line 3 in <module>

Current thread's C stack trace (most recent call first):
  Binary file "python", at _Py_DumpStack+0x30 [0x1]
"""
    assert format_stack_dumps(dict.fromkeys(range(4), dump)) == (
        "PEs 0-3 in Allreduce() at /café.py:3 (most recent call last):\n"
        '  File "/café.py", line 3, in <module>\n'
    )
