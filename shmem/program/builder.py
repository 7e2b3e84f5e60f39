"""The builder through which algorithms and operations emit instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from shmem.abi.executor import Opcode
from shmem.program.executable import WaitInfo

NON_TEMPORAL_FOOTPRINT = 1 << 62  # see ProgramBuilder.copy


class Register:
    """A word that is known only when the program runs. Arithmetic on it emits instructions."""

    __slots__ = ("builder",)

    def __init__(self, builder: ProgramBuilder) -> None:
        self.builder = builder

    def __add__(self, other: Value) -> Value:
        return self.builder.multiply_add(self, 1, other)

    def __sub__(self, other: Value) -> Value:
        return self.builder.multiply_add(other, -1, self)

    def __rsub__(self, other: int) -> Value:
        return self.builder.multiply_add(self, -1, other)

    def __mul__(self, other: Value) -> Value:
        return self.builder.multiply_add(self, other, 0)

    def __floordiv__(self, other: Value) -> Value:
        return self if other == 1 else self.builder.compute(Opcode.DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Value:
        return self.builder.compute(Opcode.DIVIDE, other, self)

    __radd__ = __add__
    __rmul__ = __mul__


# Plain integers fold as the program is built, so one algorithm gives both a program for every size
# and, from a graph's fixed sizes, one with no arithmetic left.
type Value = int | Register
# The address of compiled code, or a Python function that takes the same words as arguments.
type Function = int | Callable[..., None]
type Conditions = list[tuple[Value, Value]]  # each (a, b) stands for a >= b
type Block = Callable[[], None]  # emits instructions


@dataclass(eq=False)
class Label:
    instruction: int = -1


class Instruction(NamedTuple):
    opcode: Opcode
    operands: tuple[Value | Label, ...]


class ProgramBuilder:
    has_virtual_addresses = False  # whether only `copy` can access the operands

    def __init__(self, n_inputs: int = 0) -> None:
        self.inputs = [Register(self) for _ in range(n_inputs)]
        self.instructions: list[Instruction] = []
        self.objects: list[object] = []
        self.static_variables: list[Register] = []

    def emit(self, opcode: Opcode, *operands: Value | Label) -> None:
        self.instructions.append(Instruction(opcode, operands))

    def keep_alive(self, owner: object) -> int:
        """Keep `owner` alive as long as the program, and return its index."""
        self.objects.append(owner)
        return len(self.objects) - 1

    def compute(self, opcode: Opcode, *operands: Value) -> Register:
        result = Register(self)
        self.emit(opcode, result, *operands)
        return result

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        if isinstance(a, int) and isinstance(b, int):
            return a * b + c
        if a == 0 or b == 0:
            return c
        if c == 0 and (a == 1 or b == 1):
            return b if a == 1 else a
        return self.compute(Opcode.MULTIPLY_ADD, a, b, c)

    def minimum(self, a: Value, b: Value) -> Value:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.compute(Opcode.MINIMUM, a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.compute(Opcode.MAXIMUM, a, b)

    def variable(self, initial: Value) -> Register:
        """Return a register that `assign` may change."""
        return self.compute(Opcode.MULTIPLY_ADD, initial, 1, 0)

    def add_static_variable(self) -> Register:
        """Return a register that is 0 in the first run, and keeps its value between runs."""
        self.static_variables.append(Register(self))
        return self.static_variables[-1]

    def assign(self, variable: Register, value: Value, plus: Value = 0) -> None:
        self.emit(Opcode.MULTIPLY_ADD, variable, value, 1, plus)

    def assign_indexed(self, variables: Sequence[Value], index: Value, value: Value) -> None:
        self.emit(Opcode.ASSIGN_INDEXED, index, value, *variables)

    def load(self, address: Value) -> Register:
        return self.compute(Opcode.LOAD, address)

    def store(self, address: Value, value: Value) -> None:
        self.emit(Opcode.STORE, address, value)

    def copy(self, target: Value, source: Value, nbytes: Value, footprint: Value = 0) -> None:
        """Emit a copy. The ranges may overlap, and `nbytes` < 1 copies nothing.

        `footprint` is the number of bytes that all PEs write in the whole call. If it exceeds the
        cache, the stores are non-temporal. If it equals that limit, see `memcpy.copy_for_peer`.
        """
        if target != source and nbytes != 0:
            self.emit(Opcode.COPY, target, source, nbytes, footprint)

    def call(self, function: Function, *arguments: Value) -> None:
        if isinstance(function, int):
            self.emit(Opcode.CALL, function, *arguments)
        else:
            self.emit(Opcode.HOST, self.keep_alive(function), *arguments)

    def wait(self, info: WaitInfo, condition: Value, *arguments: Value) -> None:
        """Poll the compiled function `condition` until it returns a nonzero value."""
        self.emit(Opcode.WAIT, self.keep_alive(info), condition, *arguments)

    def bind_label(self, label: Label) -> Label:
        label.instruction = len(self.instructions)
        return label

    def jump_if_less(self, a: Value, b: Value, label: Label) -> None:
        if not (isinstance(a, int) and isinstance(b, int) and a >= b):
            self.emit(Opcode.JUMP_IF_LESS, a, b, label)

    def jump(self, label: Label) -> None:
        self.jump_if_less(0, 1, label)

    def branch(self, conditions: Conditions, if_all: Block, otherwise: Block | None = None) -> None:
        """Emit `if all(conditions)`, omitting a branch that cannot run."""
        folded = [a >= b for a, b in conditions if isinstance(a, int) and isinstance(b, int)]
        else_label, end = Label(), Label()
        if all(folded):
            for a, b in conditions:
                self.jump_if_less(a, b, else_label)
            if_all()
            if len(folded) == len(conditions):
                return
            if otherwise:
                self.jump(end)
        self.bind_label(else_label)
        if otherwise:
            otherwise()
        self.bind_label(end)

    def require(self, conditions: Conditions, check: Function, *arguments: Value) -> None:
        """Call `check` unless all `conditions` hold."""
        self.branch(conditions, lambda: None, lambda: self.call(check, *arguments))

    def repeat(self, values: range) -> Iterator[Value]:
        """Emit the body of a `for` statement once, as a loop over the consecutive `values`."""
        if len(values) < 2:
            yield from values
            return
        counter = self.variable(values.start)
        top = self.bind_label(Label())
        yield counter
        self.emit(Opcode.NEXT, counter, values.stop, top)

    @contextmanager
    def loop(self, stop: Value, step: Value = 1) -> Iterator[Value]:
        """Run the body at 0, step, ... below `stop`, and at least once. The body may set `stop`."""
        if isinstance(stop, int) and isinstance(step, int) and stop <= step:
            yield 0
            return
        counter = self.variable(0)
        top = self.bind_label(Label())
        yield counter
        self.assign(counter, counter, plus=step)
        self.jump_if_less(counter, stop, top)

    @contextmanager
    def tiles(self, nbytes: Value, tile: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the (start, length) of each tile. `nbytes` = 0 gives one empty tile."""
        with self.loop(nbytes, tile) as start:
            yield start, self.minimum(nbytes - start, tile)
