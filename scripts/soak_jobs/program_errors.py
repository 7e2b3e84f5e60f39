"""Soak steps that are invalid programs. Each must raise its expected error on every PE."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import shmem
from soak_jobs.steps import Step


def catch_misspelled_keyword(step: Step, faulty_pe: int) -> None:
    target, source = step.make_operands()
    try:
        shmem.allreduce(target, source, **({"opp": "sum"} if step.pe == faulty_pe else {}))
    except TypeError:
        shmem.allreduce(target, source)


def allocate_different_shapes(step: Step, faulty_pe: int) -> None:
    shmem.zeros((2, 3) if step.pe == faulty_pe else (3, 2))


def deadlock_with_idle_pool(step: Step, faulty_pe: int) -> None:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        shmem.recv(np.zeros(1), step.left)


def deadlock_two_pes_while_others_poll(step: Step, faulty_pe: int) -> None:
    flag, pair = step.copy_to_heap(np.zeros(1, int)), [faulty_pe, (faulty_pe + 1) % step.n_pes]
    if step.pe in pair:
        shmem.recv(np.zeros(1), sum(pair) - step.pe)
    while not shmem.test(flag, shmem.CMP_EQ, 1):
        time.sleep(0.01)


def deadlock_with_blocked_consumer(step: Step, faulty_pe: int) -> None:
    items: queue.Queue[None] = queue.Queue()
    consumer = threading.Thread(target=items.get)
    consumer.start()
    try:
        shmem.recv(np.zeros(1), None if step.pe == faulty_pe else faulty_pe)
    finally:
        items.put(None)
        consumer.join()


EXPECTED_ERRORS: dict[Callable[[Step, int], None], type[Exception]] = {
    catch_misspelled_keyword: shmem.MismatchError,
    allocate_different_shapes: shmem.MismatchError,
    deadlock_with_idle_pool: shmem.DeadlockError,
    deadlock_two_pes_while_others_poll: shmem.DeadlockError,
    deadlock_with_blocked_consumer: shmem.DeadlockError,
}
