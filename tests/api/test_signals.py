import operator
import os

import numpy as np
import pytest
from openshmem_paths import both_paths, both_paths_with_fallback, local_pes
from processes import wait_until_sleeping

import shmem

pytestmark = pytest.mark.multi_host(2, 3)

SYMBOLS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


@pytest.mark.pes(8)
def test_put_signal_payload_is_visible_before_signal():
    pe, left, right = local_pes()
    receive_buffer, full, free = shmem.zeros(20_000, int), shmem.new_signal(), shmem.new_signal()
    for iteration in range(1, 101):
        size = (1, 100, receive_buffer.size)[iteration % 3]
        shmem.put_signal(
            receive_buffer, np.full(size, 10 * iteration + pe), right, full, 1, shmem.SIGNAL_ADD
        )
        assert shmem.signal_wait_until(full, shmem.CMP_GE, iteration) == iteration
        assert (receive_buffer[:size] == 10 * iteration + left).all()
        shmem.signal_op(free, iteration, "set", left)
        shmem.wait_until(free, "==", iteration)
    assert shmem.signal_fetch(full) == 100
    shmem.del_signal(full)


@pytest.mark.pes(1)
@both_paths
def test_tests_and_waits_of_every_form_match_numpy():
    for dtype in ("i1", "u2", "i4", "i8", "u8"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        ivars = shmem.array([low, 9, 1, 9, high, 9, 1], dtype)[::2]
        vector = np.array([1, 1, 1, high], dtype)
        for symbol, name in SYMBOLS.items():
            for value in (low, 1, high, vector, vector.tolist()):
                matches = getattr(operator, name)(ivars, np.array(value, dtype))
                for status in (None, [0, 1, 0, 0], np.array([0, 0, 256, 1], "i4"), [1] * 4):
                    check_forms(ivars, symbol, value, status, matches)
                if np.isscalar(value):
                    cmp = shmem.CMP[name.upper()]
                    assert shmem.test(ivars[2:3], cmp, value) is bool(matches[2])
                    if matches[2]:
                        assert shmem.signal_wait_until(ivars[2:3], name.title(), value) == high
    assert shmem.test_all(ivars[:0], "==", 1)
    assert shmem.wait_until_any(ivars[:0], "==", 1) is None


def check_forms(ivars, cmp, value, status, matches):
    def call(name):
        form = getattr(shmem, name if np.isscalar(value) else f"{name}_vector")
        return form(ivars, cmp, value, status)

    included = np.equal([0] * 4 if status is None else status, 0)
    actual = np.flatnonzero(matches & included).tolist()
    assert call("test_all") is bool(matches[included].all())
    if matches[included].all():
        assert call("wait_until_all") is None
    for verb in ["test"] + ["wait_until"] * (bool(actual) or not included.any()):
        assert call(f"{verb}_some") == actual
        assert call(f"{verb}_any") in (actual or [None])


@pytest.mark.pes(1)
def test_test_any_repeated_returns_every_matching_index():
    ivars = shmem.array([1, 0, 1, 1])
    assert {shmem.test_any(ivars, "==", 1) for _ in range(300)} == {0, 2, 3}


@pytest.mark.pes(8)
def test_waits_with_unmet_condition_sleep():
    my_pe = shmem.my_pe()
    ivars = shmem.zeros(2, int)
    shmem.quiet()
    pids = shmem.allgather_object(os.getpid())
    if my_pe == 0:
        for index in (1, 0):
            wait_until_sleeping(pids[1:])
            for pe in range(1, 8):
                shmem.atomic_set(ivars[index:][:1], 4, pe)
        return
    wait, expected = [
        (lambda: shmem.wait_until(ivars[:1], "==", 4), None),
        (lambda: shmem.signal_wait_until(ivars[:1], ">", 0), 4),
        (lambda: shmem.wait_until_all(ivars, "!=", 0), None),
        (lambda: shmem.wait_until_all_vector(ivars, "==", [4, 4]), None),
        (lambda: shmem.wait_until_any(ivars, "==", 4, [0, 1]), 0),
        (lambda: shmem.wait_until_any_vector(ivars, "==", [4, 5]), 0),
        (lambda: shmem.wait_until_some_vector(ivars, ">", [3, 4]), [0]),
    ][my_pe - 1]
    assert wait() == expected
    assert ivars.tolist() == [4, 4]


@pytest.mark.pes(2)
@both_paths_with_fallback
def test_put_signal_with_invalid_signal_writes_nothing():
    receive_buffer, signal, pe = shmem.zeros(2), shmem.new_signal(), 1 - shmem.my_pe()
    for error, arguments in [
        (ValueError, (np.zeros(1, "u8"), 1, shmem.SIGNAL_SET)),
        (ValueError, (signal, -1, shmem.SIGNAL_SET)),
        (ValueError, (signal, 1, 2)),
        (TypeError, (receive_buffer[:1], 1, shmem.SIGNAL_ADD)),
    ]:
        with pytest.raises(error):
            shmem.put_signal(receive_buffer, np.ones(2), pe, *arguments)
    with pytest.raises(ValueError, match="needs 3"):
        shmem.put_signal(receive_buffer, np.ones(3), pe, signal, 1, shmem.SIGNAL_SET)
    for error, call in [
        (ValueError, lambda: shmem.wait_until(signal, "=>", 1)),
        (ValueError, lambda: shmem.wait_until(signal, 7, 1)),
        (ValueError, lambda: shmem.wait_until(signal, "==", -1)),
        (ValueError, lambda: shmem.wait_until(np.zeros(1, int), "==", 1)),
        (ValueError, lambda: shmem.wait_until_all_vector(signal, "==", [])),
        (ValueError, lambda: shmem.wait_until_any(signal, "==", 1, status=[])),
        (TypeError, lambda: shmem.wait_until_all(receive_buffer, "==", 1)),
    ]:
        with pytest.raises(error):
            call()
    shmem.barrier_all()
    assert not receive_buffer.any() and not signal.any()


@pytest.mark.pes(2)
def test_waits_on_all_pes_raise_deadlock_and_later_polls_raise():
    signal = shmem.new_signal()
    with pytest.raises(shmem.DeadlockError, match=r"wait_until\(>= 3\) at .*test_signals.py"):
        shmem.wait_until(signal, ">=", 3)
    for poll in (lambda: shmem.test(signal, "==", 0), lambda: shmem.g(signal, 0), shmem.quiet):
        with pytest.raises(shmem.DeadlockError):
            poll()
