"""Validation of torch's collectives, and their translation into calls on one team.

Each function has the name and the parameters of a method of torch's `Backend`, after `team`.
Torch passes most tensors in lists of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

import shmem
from shmem import Team
from shmem.torch import list_collectives
from shmem.torch.reductions import SUM, allreduce_list, allreduce_sparse, parse_reduce_op
from shmem.torch.tensors import view_as_array

# The tensors that a collective writes, the function that runs it, and that function's arguments.
type Call = tuple[list[Tensor], Callable[..., object], tuple[Any, ...]]


def get_only_item[Item](items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise ValueError(f"this call takes one tensor per rank, got {len(items)}")
    return items[0]


def _check_size(call: str, parameter: str, array: np.ndarray, count: int) -> None:
    if array.size != count:
        raise ValueError(f"{call}: the {parameter} has {array.size} elements but must have {count}")


def _view_per_rank(call: str, team: Team, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    if len(tensors) != team.n_pes():
        raise ValueError(
            f"{call} needs a tensor for each of {team.n_pes()} ranks, but got {len(tensors)}"
        )
    return [view_as_array(tensor) for tensor in tensors]


def _view_replicas(call: str, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    kinds = {(tuple(tensor.shape), tensor.dtype) for tensor in tensors}
    if len(kinds) != 1:
        raise ValueError(f"{call} needs tensors of one shape and dtype, got {list(kinds)}")
    return [view_as_array(tensor) for tensor in tensors]


def _chain_calls(calls: Sequence[Call]) -> Call:
    def run_all() -> None:
        for _, function, operands in calls:
            function(*operands)

    return [tensor for call in calls for tensor in call[0]], run_all, ()


def allreduce(team: Team, tensors: list[Tensor], options: Any) -> Call:
    if tensors and tensors[0].is_sparse:
        if options.reduceOp != SUM:
            raise ValueError(f"a sparse all_reduce takes only SUM, got {options.reduceOp.op.name}")
        return tensors, allreduce_sparse, (tensors, team)
    if len(tensors) != 1:
        arrays = _view_replicas("all_reduce", tensors)
        function, op = parse_reduce_op(allreduce_list, options.reduceOp, tensors[0])
        return tensors, function, (arrays, arrays, op, team)
    array = view_as_array(tensors[0])
    function, op = parse_reduce_op(shmem.allreduce, options.reduceOp, tensors[0])
    return tensors, function, (array, array, op, team)


def allreduce_coalesced(team: Team, tensors: list[Tensor], options: Any) -> Call:
    return _chain_calls([allreduce(team, [tensor], options) for tensor in tensors])


def reduce(team: Team, tensors: list[Tensor], options: Any) -> Call:
    array = view_as_array(get_only_item(tensors))
    function, op = parse_reduce_op(shmem.reduce_to, options.reduceOp, tensors[0])
    return tensors, function, (array, array, options.rootRank, op, team)


def broadcast(team: Team, tensors: list[Tensor], options: Any) -> Call:
    if not 0 <= (index := options.rootTensor) < len(tensors):
        raise ValueError(f"broadcast: rootTensor is {index}, but there are {len(tensors)} tensors")
    if len(tensors) == 1:
        array = view_as_array(tensors[0])
        return tensors, shmem.broadcast, (array, array, options.rootRank, None, team)
    arrays, root = _view_replicas("broadcast", tensors), options.rootRank
    calls: list[Call] = [
        ([tensor], shmem.broadcast, (array, arrays[index], root, None, team))
        for tensor, array in zip(tensors, arrays, strict=True)
    ]
    return _chain_calls(calls)


def _allgather_into_list(team: Team, outputs: list[Tensor], input: Tensor) -> Call:
    targets, source = _view_per_rank("all_gather", team, outputs), view_as_array(input)
    _check_size("all_gather", "rank's own output", targets[team.my_pe()], source.size)
    return outputs, list_collectives.allgather, (targets, source, team)


def allgather(team: Team, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Call:
    """Each list of `outputs` gets all inputs, in the order of ranks and then of `inputs`."""
    if not inputs or len(outputs) != len(inputs):
        raise ValueError(f"all_gather got {len(inputs)} inputs and {len(outputs)} output lists")
    calls = [
        _allgather_into_list(team, tensors[index :: len(inputs)], input)
        for tensors in outputs
        for index, input in enumerate(inputs)
    ]
    return calls[0] if len(calls) == 1 else _chain_calls(calls)


def allgather_coalesced(
    team: Team, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any
) -> Call:
    pairs = zip(map(list, zip(*outputs, strict=True)), inputs, strict=True)
    return _chain_calls([_allgather_into_list(team, *pair) for pair in pairs])


def all_gather_single(team: Team, output: Tensor, input: Tensor, options: Any) -> Call:
    target, source = view_as_array(output), view_as_array(input)
    _check_size("all_gather_single", "output", target, source.size * team.n_pes())
    return [output], shmem.allgather, (target, source, team)


def all_gather_single_coalesced(
    team: Team, outputs: list[Tensor], inputs: list[Tensor], options: Any
) -> Call:
    pairs = zip(outputs, inputs, strict=True)
    return _chain_calls([all_gather_single(team, *pair, options) for pair in pairs])


def reduce_scatter(
    team: Team, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any
) -> Call:
    target = view_as_array(get_only_item(outputs))
    sources = _view_per_rank("reduce_scatter", team, get_only_item(inputs))
    _check_size("reduce_scatter", "output", target, sources[team.my_pe()].size)
    function, op = parse_reduce_op(list_collectives.reduce_scatter, options.reduceOp, outputs[0])
    return outputs, function, (target, sources, op, team)


def reduce_scatter_single(team: Team, output: Tensor, input: Tensor, options: Any) -> Call:
    target, source = view_as_array(output), view_as_array(input)
    _check_size("reduce_scatter_single", "input", source, target.size * team.n_pes())
    function, op = parse_reduce_op(shmem.reduce_scatter, options.reduceOp, input)
    return [output], function, (target, source, op, team)


def reduce_scatter_single_coalesced(
    team: Team, outputs: list[Tensor], inputs: list[Tensor], options: Any
) -> Call:
    pairs = zip(outputs, inputs, strict=True)
    return _chain_calls([reduce_scatter_single(team, *pair, options) for pair in pairs])


def gather(team: Team, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Call:
    root, source = options.rootRank, view_as_array(get_only_item(inputs))
    if root != team.my_pe():
        return [], list_collectives.gather, ([], source, root, team)
    targets = _view_per_rank("gather", team, get_only_item(outputs))
    return outputs[0], list_collectives.gather, (targets, source, root, team)


def gather_single(team: Team, output: Tensor, input: Tensor, options: Any) -> Call:
    root, target, source = options.rootRank, view_as_array(output), view_as_array(input)
    if root == team.my_pe():
        _check_size("gather_single", "output", target, source.size * team.n_pes())
    return [output], shmem.gather, (target, source, root, team)


def scatter(team: Team, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Call:
    root, target = options.rootRank, view_as_array(get_only_item(outputs))
    sources = _view_per_rank("scatter", team, get_only_item(inputs)) if root == team.my_pe() else []
    return outputs, list_collectives.scatter, (target, sources, root, team)


def alltoall(team: Team, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Call:
    targets, sources = (_view_per_rank("all_to_all", team, side) for side in (outputs, inputs))
    return outputs, list_collectives.alltoall, (targets, sources, team)


def _count_elements(parameter: str, tensor: Tensor, splits: list[int], n_ranks: int) -> list[int]:
    row_count = len(tensor)
    splits = splits or [row_count // n_ranks] * n_ranks
    if sum(splits) != row_count:
        raise ValueError(
            f"all_to_all_single: the {parameter} has {row_count} rows, which do not split into "
            f"{splits}"
        )
    row_size = tensor.numel() // max(row_count, 1)
    return [split * row_size for split in splits]


def all_to_all_single(
    team: Team,
    output: Tensor,
    input: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    options: Any,
) -> Call:
    target, source = view_as_array(output), view_as_array(input)
    send_counts = _count_elements("input", input, input_splits, team.n_pes())
    recv_counts = _count_elements("output", output, output_splits, team.n_pes())
    return [output], list_collectives.alltoallv, (target, source, send_counts, recv_counts, team)


def barrier(team: Team, options: Any) -> Call:
    return [], shmem.barrier, (team,)
