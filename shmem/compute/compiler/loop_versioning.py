"""Hoists the index checks out of a kernel's innermost `range` loops, so that LLVM vectorizes them.

Numba wraps each negative index and checks its bounds. Here a loop is lowered twice: without both
for the accesses whose indices are known in advance, and as it is. A test of the first and last
iteration selects the version, so an index out of range still raises at its own iteration.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils, compiler, ir, lowering, typed_passes
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.compiler_machinery import register_pass

from shmem.native.ir_helpers import WORD_TYPE
from shmem.native.numba_settings import override_attribute

_COUNTER = sentinel("_COUNTER")
_OPERATIONS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
# An int, a variable that the loop does not assign, _COUNTER, or (operation, left, right).
type _Index = Any


class _Access(NamedTuple):
    operands: tuple[ir.Var, ir.Var]  # the statement's array and index
    array: ir.Var  # the same array, before the loop
    indices: list[_Index]


def _count_counters(index: _Index) -> int:
    return sum(map(_count_counters, index[1:])) if isinstance(index, tuple) else index is _COUNTER


class _Loop:
    """An innermost loop, and its accesses by the `id` of their statements."""

    def __init__(self, lower: Any, loop: Any, definitions: dict[str, list[Any]]) -> None:
        self.labels = sorted(loop.body)
        self._get_type, self._definitions = lower.typeof, definitions
        statements = [each for label in self.labels for each in lower.blocks[label].body]
        self._assigned = {each.target.name for each in statements if isinstance(each, ir.Assign)}
        self._step = next(lower.blocks[loop.header].find_exprs("iternext"), None)
        self.iterator: Any = self._step and self._resolve(self._step.value)
        self.accesses: dict[int, _Access] = {}
        if self._has_type(self.iterator, types.range_iter64_type):
            found = {id(each): self._parse_access(each) for each in statements}
            self.accesses = {key: access for key, access in found.items() if access}

    def _has_type(self, value: Any, numba_type: Any) -> bool:
        return (
            isinstance(value, ir.Var) and types.unliteral(self._get_type(value.name)) == numba_type
        )

    def _resolve(self, value: Any) -> Any:
        """Follow assignments to a variable from outside the loop, an expression, or None."""
        while isinstance(value, ir.Var) and value.name in self._assigned:
            first, *others = self._definitions[value.name]
            value = None if others else first
        return value

    def _parse_index(self, variable: ir.Var) -> _Index | None:
        value = self._resolve(variable)
        if not self._has_type(variable, types.int64):
            return None
        if isinstance(value, ir.Var):
            return value if self._has_type(value, types.int64) else None
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return int(value.value)
        if getattr(value, "op", None) == "pair_first":
            return _COUNTER if self._resolve(value.value) is self._step else None
        if getattr(value, "op", None) != "binop" or value.fn not in _OPERATIONS:
            return None
        index = _OPERATIONS[value.fn], self._parse_index(value.lhs), self._parse_index(value.rhs)
        # With any other slope than 1 or -1, an overflow could hide between the two ends.
        is_monotonic = _count_counters(index) <= (value.fn is not operator.mul)
        return index if is_monotonic and not any(part is None for part in index) else None

    def _parse_access(self, statement: Any) -> _Access | None:
        if (operands := _get_operands(statement)) is None:
            return None
        array, index = map(self._resolve, operands)
        is_tuple = getattr(index, "op", None) == "build_tuple"
        indices = list(map(self._parse_index, index.items if is_tuple else operands[1:]))
        array_type: Any = self._get_type(array.name) if isinstance(array, ir.Var) else None
        is_element = type(array_type) is types.Array and array_type.ndim == len(indices)
        is_known = not any(each is None for each in indices)
        return _Access(operands, array, indices) if is_element and is_known else None


def _get_operands(statement: Any) -> tuple[ir.Var, ir.Var] | None:
    """Return the container and the index, if `statement` loads or stores an item."""
    node = statement.value if isinstance(statement, ir.Assign) else statement
    match getattr(node, "op", type(node)):
        case "getitem":
            return node.value, node.index
        case "static_getitem" if node.index_var:
            return node.value, node.index_var
        case ir.SetItem:
            return node.target, node.index
        case ir.StaticSetItem if node.index_var:
            return node.target, node.index_var
    return None


def _find_loops(lower: Any) -> Iterator[tuple[Any, _Loop]]:
    """Yield each loop that has accesses to hoist, with the jump that enters it."""
    definitions = defaultdict(list)
    for block in lower.blocks.values():
        for assignment in block.find_insts(ir.Assign):
            definitions[assignment.target.name].append(assignment.value)
    loops = compute_cfg_from_blocks(dict(lower.blocks)).loops()
    for each in loops.values():
        jump, *others = (lower.blocks[label].terminator for label in each.entries)
        is_innermost = len(each.body & loops.keys()) == 1
        loop = _Loop(lower, each, definitions) if is_innermost and not others else None
        if loop and loop.accesses and isinstance(jump, ir.Jump):
            yield jump, loop


class _VersioningLower(lowering.Lower):
    def init(self) -> None:
        super().init()
        loops = () if self.generator_info else _find_loops(self)
        self._loops = {id(jump): loop for jump, loop in loops}
        self._unchecked: dict[int, _Access] = {}

    def lower_inst(self, inst: Any) -> None:
        if id(inst) in self._loops:
            self._lower_versions(self._loops[id(inst)], inst.target)
        elif id(inst) in self._unchecked:
            with override_attribute(self.context, "enable_boundscheck", False):
                self._lower_unsigned_access(inst)
        else:
            super().lower_inst(inst)

    def _lower_versions(self, loop: _Loop, header: int) -> None:
        """Emit the test and the unchecked version. Numba emits the other one later."""
        copies = {label: self.function.append_basic_block("unchecked") for label in loop.labels}
        self.builder.cbranch(self._emit_bounds_test(loop), copies[header], self.blkmap[header])
        with (
            override_attribute(self, "blkmap", self.blkmap | copies),
            override_attribute(self, "_unchecked", loop.accesses),
        ):
            for label, copy in copies.items():
                self.builder.position_at_end(copy)
                self.lower_block(self.blocks[label])

    def _emit_bounds_test(self, loop: _Loop) -> Any:
        context, builder = self.context, self.builder
        iterator_type = types.range_iter64_type
        iterator = context.make_helper(builder, iterator_type, self.loadvar(loop.iterator.name))
        first = builder.load(iterator.iter)
        last = builder.add(first, builder.sub(builder.load(iterator.count), WORD_TYPE(1)))
        is_valid = builder.icmp_signed("==", iterator.step, WORD_TYPE(1))
        for _, array, indices in loop.accesses.values():
            fields = context.make_array(self.typeof(array.name))
            shape = fields(context, builder, self.loadvar(array.name)).shape
            for index, extent in zip(indices, cgutils.unpack_tuple(builder, shape), strict=True):
                for counter in (first, last):
                    in_range = builder.icmp_unsigned("<", self._emit_index(index, counter), extent)
                    is_valid = builder.and_(is_valid, in_range)
        return is_valid

    def _emit_index(self, index: _Index, counter: Any) -> Any:
        if isinstance(index, tuple):
            operands = [self._emit_index(part, counter) for part in index[1:]]
            return getattr(self.builder, index[0])(*operands)
        if isinstance(index, ir.Var):
            return self._cast_var(index, types.int64)
        return counter if index is _COUNTER else WORD_TYPE(index)

    def _lower_unsigned_access(self, statement: Any) -> None:
        array, index = self._unchecked[id(statement)].operands
        array_type = self.typeof(array.name)
        is_tuple = isinstance(self.typeof(index.name), types.BaseTuple)
        index_type = types.UniTuple(types.uintp, array_type.ndim) if is_tuple else types.uintp
        if isinstance(statement, ir.Assign):
            signature, name = array_type.dtype(array_type, index_type), statement.target.name
            self.storevar(
                self.lower_getitem(self.typeof(name), None, array, index, signature), name
            )
        else:
            signature = types.none(array_type, index_type, self.fndesc.calltypes[statement].args[2])
            self.lower_setitem(array, index, statement.value, signature)


@register_pass(mutates_CFG=True, analysis_only=False)
class _VersioningLowering(typed_passes.NativeLowering):
    _name = "shmem_versioning_lowering"
    lowering_class = _VersioningLower


class KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_VersioningLowering if each is typed_passes.NativeLowering else each, description)
            for each, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
