"""The executor: runs a program until it ends or needs Python, and can resume from there."""

from typing import Any

from shmem.abi.executor import HEADER_WORDS, ExecutionContext, Opcode, Status
from shmem.abi.layout import WORD
from shmem.abi.signature import ARGUMENT_ERRORS_SHIFT
from shmem.native.backoff import as_backoff, back_off, finish_wait, get_remaining_ns
from shmem.native.intrinsics import (
    as_words,
    call_pointer,
    get_runtime,
    make_accessor,
)
from shmem.native.memcpy import copy_bytes, copy_for_peer
from shmem.native.synchronization import (
    PROTOCOLS_DIFFER,
    SIGNATURES_DIFFER,
    STILL_WAITING,
    as_comm,
    await_synchronization,
    post_header,
)
from shmem.native.toolchain import export, native

as_context = make_accessor(ExecutionContext)


@native
def _get_blocked_status(execution: Any) -> int:
    holds_gil = as_backoff(execution.backoff).holds_gil
    return Status.RELEASE_GIL.value if holds_gil else Status.WAITING.value


@export
def execute_program(context_address: int) -> int:
    """Run from the execution context's position and return a Status."""
    execution = as_context(context_address)
    as_backoff(execution.backoff).deadline = 0
    code = execution.code
    registers = as_words(execution.registers)
    position = execution.position
    while True:
        opcode = as_words(code)[position]
        count = as_words(code)[position + 1]
        operands = as_words(code + WORD * (position + HEADER_WORDS))
        next_position = position + HEADER_WORDS + count

        if opcode == Opcode.MULTIPLY_ADD.value:
            product = registers[operands[1]] * registers[operands[2]]
            registers[operands[0]] = product + registers[operands[3]]
            next_position = position + HEADER_WORDS + 4  # the next fetch need not wait for `count`
        elif opcode == Opcode.MINIMUM.value:
            registers[operands[0]] = min(registers[operands[1]], registers[operands[2]])
        elif opcode == Opcode.MAXIMUM.value:
            registers[operands[0]] = max(registers[operands[1]], registers[operands[2]])
        elif opcode == Opcode.DIVIDE.value:
            registers[operands[0]] = registers[operands[1]] // registers[operands[2]]
        elif opcode == Opcode.LOAD.value:
            registers[operands[0]] = as_words(registers[operands[1]])[0]
            next_position = position + HEADER_WORDS + 2
        elif opcode == Opcode.STORE.value:
            as_words(registers[operands[0]])[0] = registers[operands[1]]
        elif opcode == Opcode.JUMP_IF_LESS.value:
            next_position = position + HEADER_WORDS + 3
            if registers[operands[0]] < registers[operands[1]]:
                next_position = registers[operands[2]]
                if next_position <= position and get_remaining_ns(execution.backoff) <= 0:
                    execution.position = next_position
                    return Status.PAUSED.value
        elif opcode == Opcode.COPY.value:
            target, source = registers[operands[0]], registers[operands[1]]
            if target != source and registers[operands[2]] > 0:
                excess = registers[operands[3]] - get_runtime().streaming_bytes
                if excess == 0:
                    copy_for_peer(target, source, registers[operands[2]])
                else:
                    copy_bytes(target, source, registers[operands[2]], excess > 0)
        elif opcode == Opcode.NEXT.value:
            registers[operands[0]] += 1
            if registers[operands[0]] < registers[operands[1]]:
                next_position = registers[operands[2]]
        elif opcode == Opcode.ASSIGN_INDEXED.value:
            registers[operands[2 + registers[operands[0]]]] = registers[operands[1]]
        elif opcode == Opcode.SYNC.value or opcode == Opcode.VERIFY.value:
            if execution.comm == 0:
                execution.comm, execution.has_posted = registers[operands[0]], 1
                if opcode == Opcode.SYNC.value:
                    error_count = as_comm(execution.comm).call_argument_errors
                    context = registers[operands[6]] + (error_count << ARGUMENT_ERRORS_SHIFT)
                    post_header(
                        execution.comm, registers[operands[4]], registers[operands[5]], context
                    )
            outcome = await_synchronization(
                execution, registers[operands[1]], registers[operands[2]], registers[operands[3]]
            )
            if outcome >= SIGNATURES_DIFFER:
                execution.position = position
                if outcome == STILL_WAITING:
                    return _get_blocked_status(execution)
                return Status.MISMATCH.value
            if outcome == PROTOCOLS_DIFFER and opcode == Opcode.SYNC.value:
                next_position = registers[operands[7]]
        elif opcode == Opcode.STOP.value:
            return Status.DONE.value
        else:
            arguments = as_words(execution.arguments)
            for index in range(count):
                arguments[index] = registers[operands[index]]
            if opcode == Opcode.WAIT.value:
                while not call_pointer(arguments[1], execution.arguments + 2 * WORD):
                    if not back_off(execution.backoff):
                        execution.position = position
                        return _get_blocked_status(execution)
                finish_wait(execution.backoff)
            elif opcode == Opcode.HOST.value:
                execution.position, execution.detail = next_position, count
                return Status.HOST.value
            else:
                execution.detail = call_pointer(arguments[0], execution.arguments + WORD)
                if execution.detail:
                    return Status.CALL_FAILED.value
        position = next_position
