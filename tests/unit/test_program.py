"""The program builder and the executor, against known values and against the simulator."""

import ctypes
import random

import numpy as np
import pytest
from simulator import Simulator

from shmem.jit.library import get_core
from shmem.job.lifecycle import get_current_job
from shmem.program.builder import ProgramBuilder
from shmem.program.encoding import disassemble_program, encode_program
from shmem.program.executable import Executable, WaitInfo


def build_executable(plan):
    return Executable(get_current_job(), encode_program(plan))


def make_random_plan(rng, memory):
    """Return a plan of arithmetic, loads, stores and overlapping copies in branches and loops."""
    plan, start = ProgramBuilder(n_inputs=3), memory.ctypes.data

    def pick_address():
        return start + 8 * rng.randrange(memory.size)

    def emit_block(values, depth):
        def pick_value():
            return rng.choice(values) if rng.random() < 0.8 else rng.randint(-3, 9)

        for _ in range(5):
            kind = rng.randrange(8 if depth else 6)
            if kind == 0:
                values.append(
                    plan.multiply_add(pick_value(), pick_value(), plan.load(pick_address()))
                )
            elif kind == 1:
                values.append(plan.minimum(pick_value(), pick_value()))
            elif kind == 2:
                values.append(plan.maximum(plan.minimum(pick_value(), 999), 0) // rng.randint(1, 7))
            elif kind == 3:
                addresses = [start + rng.randrange(memory.nbytes - 40) for _ in range(2)]
                plan.copy(*addresses, plan.minimum(pick_value(), 40))
            elif kind == 6:
                branches = [lambda: emit_block(values[:], depth - 1)] * rng.randint(1, 2)
                plan.branch(
                    [(pick_value(), pick_value()) for _ in range(rng.randint(1, 2))], *branches
                )
            elif kind == 7:
                with plan.tiles(plan.minimum(pick_value(), 7), 3) as tile:
                    emit_block([*values, *tile], depth - 1)
            else:
                plan.store(pick_address(), pick_value())

    emit_block(plan.inputs[:], depth=2)
    return plan


@pytest.mark.pes(1)
def test_executor_random_programs_match_simulator():
    changed = 0
    for seed in range(200):
        rng, initial = random.Random(seed), np.arange(16) - 4
        memory, inputs = initial.copy(), [rng.randint(-5, 20) for _ in range(3)]
        plan, simulator = make_random_plan(rng, memory), Simulator(1)
        simulator.pes[0].map_array(memory)
        simulator.run([simulator.pes[0].run(plan, *inputs)], seed)
        simulated, memory[:] = memory.copy(), initial
        build_executable(plan).run(*inputs)
        assert np.array_equal(memory, simulated), disassemble_program(plan)
        changed += not np.array_equal(memory, initial)
    assert changed > 150


@pytest.mark.pes(1)
@pytest.mark.parametrize("folded", [False, True])
def test_executor_constants_and_registers_give_known_values(folded):
    def run_program(a, b):
        plan, calls = ProgramBuilder(0 if folded else 2), []
        x, y = plan.inputs or (a, b)
        plan.call(lambda *words: calls.append(words), x * y + 1, 5 - x, x // 4, plan.maximum(x, y))
        plan.branch(
            [(x, y)], lambda: plan.call(calls.append, 1), lambda: plan.call(calls.append, 0)
        )
        with plan.tiles(x, 4) as tile:
            plan.call(lambda *words: calls.append(words), *tile)
        build_executable(plan).run(*(a, b)[: len(plan.inputs)])
        return calls

    assert run_program(9, -2) == [(-17, -4, 2, 9), 1, (0, 4), (4, 4), (8, 1)]
    assert run_program(4, 4) == [(17, 1, 1, 4), 1, (0, 4)]
    assert run_program(0, 1 << 40) == [(1, 5, 0, 1 << 40), 0, (0, 0)]


@pytest.mark.pes(1)
def test_executor_wait_polls_until_ready_then_calls():
    job, counter, polls = get_current_job(), np.zeros(1, np.int64), []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    def succeed_on_third_poll(arguments):
        polls.append(arguments[0])
        return len(polls) == 3

    plan = ProgramBuilder(n_inputs=1)
    plan.wait(
        WaitInfo("a poll", []),
        ctypes.cast(succeed_on_third_poll, ctypes.c_void_p).value,
        *plan.inputs,
    )
    plan.call(get_core().add_and_ring, counter.ctypes.data, plan.inputs[0], job.doorbell(0))
    build_executable(plan).run(42)
    assert (polls, counter) == ([42] * 3, 42)


@pytest.mark.pes(1)
def test_executor_python_call_raises_next_run_restarts():
    plan, calls = ProgramBuilder(n_inputs=1), []
    plan.call(calls.append, 1)
    plan.call(lambda divisor: 1 // divisor, *plan.inputs)
    plan.call(calls.append, 2)
    program = build_executable(plan)
    with pytest.raises(ZeroDivisionError):
        program.run(0)
    program.run(1)
    assert calls == [1, 1, 2]


def test_builder_constant_operands_emit_no_arithmetic():
    plan = ProgramBuilder(n_inputs=1)
    with plan.tiles(24, 64) as (start, length):
        plan.branch([(length, 8)], lambda: plan.copy(plan.inputs[0] + start, 4096, length))
    assert disassemble_program(plan) == "   0 copy r0, 4096, 24, 0"
