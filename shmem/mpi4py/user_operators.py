"""The step of a reduction that applies an operator from `Op.Create` to gathered contributions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmem.job.job import Job
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.memory import BYTE_DTYPE, wrap_bytes
from shmem.mpi4py.op import UserFunction
from shmem.mpi4py.packing import Buffer
from shmem.scheduling.operation import LoweringContext, Operation


@dataclass(eq=False)
class Fold(Operation):
    """Reduce the packed `rows` into the last one, in order."""

    function: UserFunction
    datatype: Datatype
    rows: np.ndarray

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return (self.rows,)

    writes = reads

    def describe(self) -> str:
        return f"fold({len(self.rows)} rows)"

    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.call(lambda: self.run(lowering.job))

    def run(self, job: Job) -> None:
        _fold_rows(self.function, self.datatype, self.rows)

    def make_recipe_step(self, job: Job, offset: int) -> Any:
        """Return the `fold` of a Recipe, whose scratch memory has the rows at `offset`.

        Equal recipes serve all user-defined operators, and all derived datatypes of one layout.
        """
        shape, predefined = self.rows.shape, self.datatype if self.datatype.is_named else None

        def fold(scratch: bytearray, op: Any, recvbuf: Any) -> None:
            rows = np.ndarray(shape, BYTE_DTYPE, scratch, offset)
            try:
                _fold_rows(op._state.function, predefined or recvbuf[-1], rows)
            except BaseException as error:
                job.abort(error)
                raise

        return fold


def _fold_rows(function: UserFunction, datatype: Datatype, rows: np.ndarray) -> None:
    state = datatype._state  # each call of `function` gets an alias, which it may free
    if state.is_dense:
        for index in range(1, len(rows)):
            function(
                wrap_bytes(rows[index - 1]), wrap_bytes(rows[index]), Datatype._from_state(state)
            )
        return
    count, offset = rows.shape[1] // datatype.size, max(-datatype.true_lb, 0)
    nbytes = offset + count * datatype.extent + max(datatype.true_ub - datatype.extent, 0)

    def unpack(packed: np.ndarray) -> Buffer:
        items = Buffer(np.zeros(nbytes, BYTE_DTYPE), offset, count, datatype)
        items.unpack(packed)
        return items

    result = unpack(rows[0])
    for packed in rows[1:]:
        previous, result = result, unpack(packed)
        function(
            wrap_bytes(previous.get_span()),
            wrap_bytes(result.get_span()),
            Datatype._from_state(state),
        )
    result.pack(rows[-1])
