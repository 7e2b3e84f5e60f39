import csv
import io
import json
import time

import numpy as np
import pytest
from processes import run_shmemrun, write_program

import shmem
from shmem import kernels


def get_records_by_name(start):
    return [record for record in shmem.prof_records() if record.name.startswith(start)]


@pytest.mark.pes(2)
def test_profiler_counts_only_while_enabled():
    values = np.ones(4)
    shmem.allreduce(values, values)
    with shmem.profile():
        for _ in range(3):
            shmem.allreduce(values, values)
    shmem.allreduce(values, values)
    with shmem.prof_frame("off"):
        pass
    (record,) = shmem.prof_records()
    assert (record.name, record.block, record.calls) == (
        "allreduce(count=4, dtype=float64, op=sum)",
        0,
        3,
    )
    assert values.tolist() == [32] * 4
    shmem.reset_prof()
    assert shmem.prof_records() == []


@pytest.mark.pes(2)
def test_profiler_separates_wait_time_from_work_time():
    with shmem.profile():
        shmem.barrier_all()
        with shmem.prof_frame("step"):
            time.sleep(0.4 * shmem.my_pe())
            shmem.barrier_all()
    (step,) = get_records_by_name("step")
    working = step.ticks - step.waiting_ticks
    assert (working > step.waiting_ticks) == (shmem.my_pe() == 1)
    assert 0 <= step.waiting_ticks <= step.ticks


@pytest.mark.pes(2)
def test_profiler_enabled_after_capture_counts_replays():
    source, target = shmem.full(10, shmem.my_pe()), shmem.zeros(20, int)
    with shmem.capture(optimize=False) as graph:
        shmem.allgather(target, source)
        shmem.copy(source, target[10:])
    graph.replay()
    if shmem.my_pe() == 0:  # profiling is not collective
        with shmem.profile():
            graph.replay(times=5)
    else:
        graph.replay(times=5)
    graph.replay()
    counts = [
        record.calls for record in (*get_records_by_name("allgather"), *get_records_by_name("copy"))
    ]
    assert counts == ([5, 5] if shmem.my_pe() == 0 else [])
    assert target.tolist() == [1] * 20


@pytest.mark.pes(1)
def test_frames_on_streams_and_in_graphs_time_execution():
    stream = shmem.Stream()
    with shmem.profile():
        with shmem.prof_frame("streamed", stream=stream):
            shmem.host_call(time.sleep, 0.02, stream=stream)
        stream.synchronize()
        with shmem.capture() as graph, shmem.prof_frame("captured"):
            shmem.host_call(time.sleep, 0.02)
        graph.replay(times=2)
    for name, calls in (("streamed", 1), ("captured", 2)):
        (record,) = get_records_by_name(name)
        assert record.calls == calls
        assert record.mean_microseconds >= 20_000


@pytest.mark.pes(2)
def test_profiler_counts_queue_rounds():
    values = np.ones(12)
    with shmem.profile(), shmem.CommQueue() as queue:
        queue.allreduce(values, values, 4, repeat=3, commit=True)
    assert [record.calls for record in get_records_by_name("round")] == [3]


@pytest.mark.pes(1)
def test_profiler_counts_each_kernel_block():
    x = np.ones(100_000, np.float32)
    with shmem.profile():
        kernels.add(x, x, out=x, blocks=4)
        with shmem.capture() as graph:
            kernels.add(x, x, out=x, blocks=3)
        graph.replay(times=2)
    counts = [(record.block, record.calls) for record in shmem.prof_records()]
    assert counts == [(0, 1), (1, 1), (2, 1), (3, 1), (0, 2), (1, 2), (2, 2)]
    assert (x == 8).all()


@pytest.mark.pes(1)
def test_profiler_table_and_csv_list_records(tmp_path):
    with shmem.profile():
        for block in (0, 2, 2):  # block 1 never runs
            with shmem.prof_frame("=move", block):
                time.sleep(0.001 * (1 + block))
    first, second = shmem.prof_records()

    text = io.StringIO()
    shmem.show_prof(text)
    _, header, *rows = (line.split() for line in text.getvalue().splitlines())
    assert header[:5] == ["BlockID", "FrameID", "Cycles", "Count", "AvgTime(us)"]
    assert rows[1][:5] == ["2", "0", str(second.ticks), "2", f"{second.ticks / 2000:.3f}"]

    path = tmp_path / "new" / "directory" / "profile.csv"
    shmem.write_prof_csv(path, {"=move": 2**20}, tile_size=16384)
    header, row = csv.reader(path.read_text().splitlines())
    assert ",".join(header) == (
        "DataSize/B,Npus,Blocks,UBsize/KB,Bandwidth/GB/s,CoreMaxTime/us,SingleCoreTime/us"
    )
    times = [first.ticks / 1000, second.ticks / 2000]
    bandwidth = 2 * 2**20 / 2**30 / (max(times) / 1e6)
    measurements = [f"{measurement:.4f}" for measurement in (bandwidth, max(times), *times)]
    assert row == ["1048576", "1", "2", "16", *measurements]

    with pytest.raises(ValueError, match="no frame named 'other'"):
        shmem.write_prof_csv(path, {"other": 1})
    assert len(path.read_text().splitlines()) == 2


def test_trace_shows_straggler_and_survives_its_crash(tmp_path):
    program = write_program(
        tmp_path,
        """
        import shmem
        shmem.barrier_all()
        with shmem.prof_frame('com"pute\\n'):
            time.sleep(0.6 * (shmem.my_pe() == 1))
        shmem.barrier_all()
        if shmem.my_pe() == 1:
            time.sleep(0.3)
            os._exit(3)
        """,
    )
    path = tmp_path / "out" / "trace.json"
    assert run_shmemrun("-n", "3", "--trace", path, program).returncode == 3
    events = json.loads(path.read_text())["traceEvents"]
    pes = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert sorted(pes.values()) == ["PE 0", "PE 1", "PE 2"]

    computing = [event for event in events if event["name"] == 'com"pute\n']
    slow = max(computing, key=lambda event: event["dur"])
    assert (len(computing), pes[slow["pid"]]) == (3, "PE 1")
    late = slow["ts"] + 0.9 * slow["dur"]
    waiting = [
        pes[event["pid"]]
        for event in events
        if event["name"] == "waiting" and event["ts"] < late < event["ts"] + event["dur"]
    ]
    assert waiting == ["PE 0", "PE 2"]
