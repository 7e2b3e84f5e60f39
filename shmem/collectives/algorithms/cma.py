"""The frame of every protocol in which the kernel copies between private memories."""

from collections.abc import Callable

from shmem.abi.layout import CommState
from shmem.collectives.algorithms.context import AlgorithmContext
from shmem.program.builder import Conditions, Label, Register, Value

_CHUNK_BYTES = 16 << 20  # far below the limit of 2 GiB per system call
# In place of its pid and of its result, from a PE whose operands the kernel cannot address.
_DECLINED = -1
# Takes the peer's pid, the target, the source, the size, and whether the target is the peer's.
type CmaCopier = Callable[[Value, Value, Value, Value, bool], None]


def try_cma(
    context: AlgorithmContext,
    conditions: Conditions,
    emit: Callable[[int, CmaCopier], None],
    done: Label,
) -> None:
    """If `conditions` hold, copy with CMA, and jump to `done` if that succeeds on all PEs.

    `emit` takes this PE's pid, and publishes it in the first word of the opening synchronization.
    """
    plan, services = context.plan, context.services
    if not services:
        return
    is_copied = Register(plan)

    def copy(pid: Value, target: Value, source: Value, nbytes: Value, is_write: bool) -> None:
        flag, skip = context.get_staging()(context.rank), Label()
        plan.jump_if_less(pid, 0, skip)
        with plan.tiles(nbytes, _CHUNK_BYTES) as (start, length):
            plan.store(flag, is_copied)
            addresses = target + start, source + start
            plan.call(services.copy_cma, pid, *addresses, length, int(is_write), flag)
            plan.assign(is_copied, plan.load(flag))
        plan.bind_label(skip)

    def emit_protocol() -> None:
        skip, is_denied = Label(), context.locate_state(CommState.is_cma_denied)
        plan.jump_if_less(0, plan.load(is_denied), skip)
        if plan.has_virtual_addresses:
            plan.assign(is_copied, _DECLINED)
            context.exchange_words(_DECLINED, 0, 0)
        else:
            plan.assign(is_copied, 1)
            emit(services.own_pid, copy)
        get_flag = context.exchange_words(is_copied)
        for pe in context.iterate_peers(context.all_ranks):
            plan.assign(is_copied, plan.minimum(is_copied, get_flag(pe, 0)))
        plan.jump_if_less(0, is_copied, done)
        plan.store(is_denied, is_copied + 1)  # 0 if a PE declined
        plan.bind_label(skip)

    plan.branch(conditions, emit_protocol)
