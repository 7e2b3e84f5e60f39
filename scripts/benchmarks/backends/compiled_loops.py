"""Loops of shmem calls in compiled code, each named after its operation."""

import numpy as np
from numba import njit

import shmem


@njit(cache=True)
def put(count: int, target: np.ndarray, source: np.ndarray, pe: int) -> None:
    for _ in range(count):
        shmem.put(target, source, pe)


@njit(cache=True)
def get(count: int, target: np.ndarray, source: np.ndarray, pe: int) -> None:
    for _ in range(count):
        shmem.get(target, source, pe)


@njit(cache=True)
def atomic_add(count: int, target: np.ndarray, value: int, pe: int) -> None:
    for _ in range(count):
        shmem.atomic_add(target, value, pe)


@njit(cache=True)
def atomic_fetch_add(count: int, target: np.ndarray, value: int, pe: int) -> None:
    for _ in range(count):
        shmem.atomic_fetch_add(target, value, pe)


@njit(cache=True)
def barrier(count: int) -> None:
    for _ in range(count):
        shmem.barrier_all()


@njit(cache=True)
def allreduce(count: int, target: np.ndarray, source: np.ndarray) -> None:
    for _ in range(count):
        shmem.allreduce(target, source)


@njit(cache=True)
def allgather(count: int, target: np.ndarray, source: np.ndarray) -> None:
    for _ in range(count):
        shmem.allgather(target, source)
