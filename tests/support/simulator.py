"""Runs all PEs' programs in one process under a seeded random schedule, and checks every access.

race        two PEs access a byte, at least one writes it, and no synchronization orders them.
            Vector clocks detect this regardless of which access runs first.
stale read  a PE reads an invalid byte: of a staging buffer not filled for this synchronization, or
            of an array that its owner has not filled yet or has already reused.
deadlock    every unfinished PE waits.

A PE is a generator. It yields False after a step that accesses memory, and True while it waits.
"""

import math
import random
from bisect import bisect_right, insort
from collections import Counter
from ctypes import sizeof

import numpy as np

from shmem.abi.executor import Opcode
from shmem.abi.layout import MAX_LAG, WORD, CommState, SyncHeader
from shmem.abi.signature import PROTOCOL_MASK
from shmem.job.communicator import CommLayout
from shmem.program.builder import Instruction, Label, Register

SEGMENT_BYTES = 1 << 32
REDUCER, CMA_COPIER = 1, 2  # the addresses of the compiled functions


class Fault(Exception):
    pass


class Race(Fault):
    pass


class StaleRead(Fault):
    pass


class Deadlock(Fault):
    pass


class Mismatch(Fault):
    pass


class BadAccess(Fault):
    pass


def reduce_sources(sources):
    """Reduce `sources` with an operator that is not commutative, to expose their order."""
    result = sources[0].view(np.uint64)
    for source in sources[1:]:
        result = result * np.uint64(3) + source.view(np.uint64)
    return result.view(np.uint8).copy()


class Region:
    """Bytes, with the last writer and the last read and write times of each."""

    def __init__(self, name, data, n_pes, is_valid=False):
        self.name = name
        self.data = data
        self.is_valid = np.full(data.size, is_valid)
        self._writer = np.zeros(data.size, np.intp)
        self._written_at = np.zeros(data.size, np.int32)
        self._read_at = np.zeros((n_pes, data.size), np.int32)

    def _check_write_order(self, pe, part):
        if np.count_nonzero(self._written_at[part] > pe.clock[self._writer[part]]):
            raise Race(f"PE {pe.number} uses {self.name}[{part}] while another PE writes it")

    def read(self, pe, part=slice(None)):
        self._check_write_order(pe, part)
        if not self.is_valid[part].all():
            raise StaleRead(f"PE {pe.number} reads {self.name}[{part}], which is invalid")
        self._read_at[pe.number, part] = pe.clock[pe.number]
        return self.data[part].copy()

    def write(self, pe, data, part=slice(None)):
        """Write `data` to `part`, or invalidate `part` if `data` is None."""
        self._check_write_order(pe, part)
        if np.count_nonzero(self._read_at[:, part] > pe.clock[:, None]):
            raise Race(f"PE {pe.number} writes {self.name}[{part}] while another PE reads it")
        self._writer[part], self._written_at[part] = pe.number, pe.clock[pe.number]
        self.is_valid[part] = data is not None
        if data is not None:
            self.data[part] = data


class AddressSpace:
    """Regions by address, with gaps between them."""

    def __init__(self, start):
        self._regions, self._starts, self._next = {}, [], start

    def reserve(self, nbytes):
        address = self._next
        self._next += (nbytes // 4096 + 2) * 4096
        return address

    def add(self, region, address=None):
        address = address or self.reserve(region.data.size)
        self._regions[address] = region
        insort(self._starts, address)
        return address

    def find(self, address, nbytes):
        index = bisect_right(self._starts, address) - 1
        region, offset = self._regions[self._starts[index]], address - self._starts[index]
        if index < 0 or offset + nbytes > region.data.size:
            raise BadAccess(f"{nbytes} bytes at {offset} of {region.name} are out of bounds")
        return region, slice(offset, offset + nbytes)


class Flag:
    """An atomic word. It carries the clocks of the PEs that have written it."""

    def __init__(self):
        self.value, self.clock = 0, 0

    def release(self, pe, value):
        self.value, self.clock = value, np.maximum(self.clock, pe.clock)
        pe.clock[pe.number] += 1
        pe.simulator.release_count += 1

    def acquire(self, pe, minimum):
        while self.value < minimum:
            yield True
        np.maximum(pe.clock, self.clock, out=pe.clock)


class StagingBuffer:
    def __init__(self, simulator, name, nbytes):
        self.header = simulator.create_region(f"the sync header of {name}", 3 * WORD)
        self.payload = simulator.create_region(name, nbytes)
        self.sequence_number, self.tree_node = Flag(), Flag()


class Communicator:
    """A team's buffers, and each PE's sequence number."""

    def __init__(self, simulator, members, tuning):
        self.members = members
        self.tuning = tuning
        self.sequences, self.verified = [0] * len(members), [0] * len(members)
        self.staging_buffers, self.tile_buffers, self.shapes = [], [], []
        self.stride = tuning.tile + 4096  # leaves a gap after every buffer
        offsets = [
            simulator.segment.reserve((tuning.staging_count + 2) * self.stride) for _ in members
        ]
        for pe, offset in zip(members, offsets, strict=True):
            ring = [
                StagingBuffer(simulator, f"staging buffer {index} of PE {pe}", tuning.staging)
                for index in range(tuning.staging_count)
            ]
            tiles = [
                simulator.create_region(f"a tile buffer of PE {pe}", tuning.tile) for _ in "01"
            ]
            for index, region in enumerate([*(staging.payload for staging in ring), *tiles]):
                simulator.segment.add(region, offset + index * self.stride)
            self.staging_buffers.append(ring)
            self.tile_buffers.append(tiles)
        pair = members if len(members) == 2 else []
        swap_buffers = [
            simulator.segment.add(simulator.create_region("a swap buffer", tuning.tile))
            for _ in pair
        ]
        for rank, pe in enumerate(simulator.pes[member] for member in members):
            payloads = tuple(pe.segment.start + offset for offset in offsets)
            mapped = tuple(pe.segment.start + offset for offset in swap_buffers)
            headers = pe.add_private(pack_words(*payloads).view(np.int64) - sizeof(SyncHeader))
            fields = CommState(headers=headers, swap_buffer=mapped[rank] if mapped else 0)
            state = pe.add_private(
                np.frombuffer(bytearray(fields)[: CommState.history.offset], "u1")
            )
            regions = pe.segment, pe.segment
            self.shapes.append(
                CommLayout(
                    rank,
                    state,
                    payloads,
                    *regions,
                    tuning,
                    mapped,
                    tuning.staging_count * self.stride,
                )
            )
            pe.comms[state] = self

    def get_staging(self, rank, sequence):
        return self.staging_buffers[rank][(sequence - 1) % self.tuning.staging_count]

    @property
    def has_tree(self):
        return len(self.members) >= self.tuning.tree_members


class Pe:
    def __init__(self, simulator, number):
        self.simulator = simulator
        self.number = number
        self.clock = np.zeros(simulator.n_pes, np.int32)
        self.clock[number] = 1
        # As in a real job, each PE maps the segment at a different address.
        self.segment = range((number + 1) * SEGMENT_BYTES, (number + 2) * SEGMENT_BYTES)
        self.private = AddressSpace(1 << 20)
        self.comms = {}
        self.functions = {}  # generators that stand for compiled functions, by address
        self.cma_copies_left = math.inf  # all later CMA copies fail
        self.allocation_count = self.add_private(pack_words(0))

    def add_private(self, array, address=None):
        region = Region("an array", array.reshape(-1).view(np.uint8), self.simulator.n_pes, True)
        return self.private.add(region, address)

    def allocate(self, name, nbytes, in_heap):
        """Return a new invalid region and its address."""
        region = self.simulator.create_region(f"PE {self.number}'s {name}", nbytes)
        if in_heap:
            return region, self.segment.start + self.simulator.segment.add(region)
        return region, self.private.add(region)

    def map_array(self, array):
        """Map `array` at its real address."""
        self.add_private(array, array.ctypes.data)

    def _find(self, address, nbytes):
        if address in self.segment:
            return self.simulator.segment.find(address - self.segment.start, nbytes)
        return self.private.find(address, nbytes)

    def read(self, address, nbytes):
        region, part = self._find(address, nbytes)
        return region.read(self, part)

    def write(self, address, data):
        region, part = self._find(address, data.size)
        region.write(self, data, part)

    def run(self, plan, *inputs):
        """Interpret `plan`. Reading an unset register raises KeyError."""
        registers = dict(zip(plan.inputs, inputs, strict=True))
        registers.update(dict.fromkeys(plan.static_variables, MAX_LAG))  # as after a first run

        def evaluate(operand):
            if isinstance(operand, Register):
                return registers[operand]
            return operand.instruction if isinstance(operand, Label) else operand

        index = 0
        while index < len(plan.instructions):
            instruction = plan.instructions[index]
            opcode, operands = instruction
            index += 1
            if opcode in _COMPUTATIONS:
                result = _COMPUTATIONS[opcode](self, *map(evaluate, operands[1:]))
                registers[operands[0]] = (result + 2**63) % 2**64 - 2**63
                continue
            if opcode == Opcode.ASSIGN_INDEXED:
                registers[operands[2 + evaluate(operands[0])]] = evaluate(operands[1])
                continue
            values = [evaluate(operand) for operand in operands]
            if opcode == Opcode.JUMP_IF_LESS:
                index = values[2] if values[0] < values[1] else index
            elif opcode == Opcode.NEXT:
                registers[operands[0]] += 1
                index = values[2] if values[0] + 1 < values[1] else index
            elif opcode == Opcode.VERIFY:
                yield from self._await_synchronization(*values)
            elif opcode == Opcode.SYNC:
                self.simulator.synchronizations.append((self.number, index - 1, values[6]))
                yield from self._post_header(values[0], *values[4:7])
                if not (yield from self._await_synchronization(*values[:4])):
                    index = values[7]
            elif opcode == Opcode.CALL and values[0] in self.functions:
                yield from self.functions[values[0]](*values[1:])
            elif opcode == Opcode.HOST:
                yield from plan.objects[values[0]](*values[1:]) or [False]
            else:
                self._execute(plan, opcode, *values)
                yield False

    def _execute(self, plan, opcode, first, *rest):
        if opcode == Opcode.STORE:
            self.write(first, pack_words(*rest))
        elif opcode == Opcode.COPY:
            source, nbytes, _ = rest
            if nbytes > 0 and first != source:
                self.write(first, self.read(source, nbytes))
        elif first == CMA_COPIER:
            pid, target, source, nbytes, is_write, result_flag = rest
            self.cma_copies_left -= 1
            self.simulator.cma_counts["write" if is_write else "read"] += 1
            if self.cma_copies_left < 0:
                self.write(result_flag, pack_words(0))
            elif nbytes > 0:
                peer = self.simulator.pes[pid]
                region, part = (self if is_write else peer)._find(source, nbytes)
                data = region.read(self, part)
                region, part = (peer if is_write else self)._find(target, nbytes)
                region.write(self, data, part)
        else:
            assert (opcode, first) == (Opcode.CALL, REDUCER)
            nbytes, _, n_sources, n_targets, *addresses = rest
            assert len(addresses) == n_sources + n_targets
            if nbytes > 0:
                result = reduce_sources(
                    [self.read(source, nbytes) for source in addresses[:n_sources]]
                )
                for target in addresses[n_sources:]:
                    self.write(target, result)

    def _post_header(self, state, *signature):
        comm = self.comms[state]
        rank = comm.members.index(self.number)
        comm.sequences[rank] = sequence = comm.sequences[rank] + 1
        staging = comm.get_staging(rank, sequence)
        staging.header.write(self, pack_words(*signature))
        staging.sequence_number.release(self, sequence)
        for field, count in (
            (CommState.next_staging, comm.tuning.staging_count),
            (CommState.next_tile, 2),
        ):
            self.write(state + field.offset, pack_words(sequence % count * comm.stride))
        yield False
        if comm.has_tree:
            yield from self._arrive_in_tree(comm, rank, sequence)

    def _arrive_in_tree(self, comm, rank, sequence):
        stride, size, differs = 1, len(comm.members), False
        while stride < size:
            span = stride * comm.tuning.group_members
            children = range(size)[rank - rank % span :][:span:stride]
            if len(children) > 1:
                node = comm.get_staging(children[1], sequence).tree_node
                yield from node.acquire(self, 0)
                node.release(self, node.value + 1 + (differs << 32))
                if node.value % 2**32 < len(children):
                    return
                differs |= node.value >= 2**32
                node.value = 0
                headers = (comm.get_staging(each, sequence).header for each in (rank, *children))
                differs |= len({header.read(self).tobytes() for header in headers}) > 1
                yield False
            stride = span
        comm.get_staging(0, sequence).tree_node.release(self, 2 * sequence + differs)

    def _await_members(self, comm, rank, sequence, members):
        """Return whether the protocols of `members` are equal."""
        *own_signature, own_context = comm.get_staging(rank, sequence).header.data.view(np.int64)
        protocols_match = True
        for staging in (comm.get_staging(member, sequence) for member in members):
            yield from staging.sequence_number.acquire(self, sequence)
            *signature, context = staging.header.read(self).view(np.int64)
            is_overwritten = staging.sequence_number.value > sequence
            if (
                is_overwritten
                or signature != own_signature
                or (context ^ own_context) & ~PROTOCOL_MASK
            ):
                raise Mismatch(f"PE {self.number} differs from {staging.header.name}")
            protocols_match &= context == own_context
        return protocols_match

    def _await_synchronization(self, state, lag, first, stop):
        comm, protocols_match = self.comms[state], True
        rank = comm.members.index(self.number)
        latest = comm.sequences[rank]
        for sequence in range(comm.verified[rank] + 1, latest - lag + 1):
            members = range(len(comm.members))
            if comm.has_tree:
                result = comm.get_staging(0, sequence).tree_node
                yield from result.acquire(self, 2 * sequence)
                members = members if result.value % 2 else ()
            protocols_match = yield from self._await_members(comm, rank, sequence, members)
            comm.verified[rank] = sequence
            comm.get_staging(rank, sequence - 1).payload.write(self, None)
        if lag:
            protocols_match = yield from self._await_members(comm, rank, latest, range(first, stop))
            self.simulator.max_lag = max(self.simulator.max_lag, latest - min(comm.sequences))
        else:
            comm.tile_buffers[rank][latest % 2].write(self, None)
        return protocols_match


def pack_words(*values):
    return np.array(values, np.int64).view(np.uint8)


assert sizeof(SyncHeader) == 4 * WORD, "the simulated header has a sequence number and three words"
_COMPUTATIONS = {
    Opcode.MULTIPLY_ADD: lambda pe, a, b, c: a * b + c,
    Opcode.MINIMUM: lambda pe, a, b: min(a, b),
    Opcode.MAXIMUM: lambda pe, a, b: max(a, b),
    Opcode.DIVIDE: lambda pe, a, b: a // b,
    Opcode.LOAD: lambda pe, address: int(pe.read(address, WORD).view(np.int64)[0]),
}


def find_syncs(plan):
    return [index for index, (opcode, _) in enumerate(plan.instructions) if opcode == Opcode.SYNC]


def remove_sync(plan, index):
    plan.instructions[index] = Instruction(Opcode.JUMP_IF_LESS, (0, 0, Label()))


class Simulator:
    def __init__(self, n_pes):
        self.n_pes = n_pes
        self.segment = AddressSpace(4096)
        self.pes = [Pe(self, number) for number in range(n_pes)]
        self.synchronizations = []  # (PE, position, context) of each that ran
        self.cma_counts = Counter()  # of reads and writes
        self.release_count = 0
        self.max_lag = 0

    def create_region(self, name, nbytes, is_valid=False):
        return Region(name, np.zeros(nbytes, np.uint8), self.n_pes, is_valid)

    def run(self, programs, seed):
        """Run one generator per PE, in random bursts of 1 to 10,000 steps."""
        schedule = random.Random(seed)
        running, blocked = dict(enumerate(programs)), set()
        while running:
            if blocked == running.keys():
                raise Deadlock(f"PEs {sorted(blocked)} wait forever")
            number = schedule.choice([number for number in running if number not in blocked])
            for _ in range(schedule.choice((1, 3, 20, 10_000))):
                release_count = self.release_count
                is_waiting = next(running[number], None)
                if self.release_count > release_count:
                    blocked.clear()
                if is_waiting is None:
                    del running[number]
                    break
                if is_waiting:
                    blocked.add(number)
                    break
