"""A blocking send, receive or both, as an operation for streams and graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shmem.abi.p2p import RECEIVES, SENDS
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.p2p.channel import get_channel
from shmem.scheduling.operation import LoweringContext, Operation


class MessageSpec(NamedTuple):
    """The arguments of one send or receive."""

    array: np.ndarray  # contiguous
    rank: int | None  # None: any member
    tag: int | None  # None: any tag


@dataclass(eq=False)
class Message(Operation):
    """Takes no order ticket on its team, since only two members are involved."""

    team_comm: Communicator
    outgoing: MessageSpec | None
    incoming: MessageSpec | None
    received: int = 0
    # Called between posting and waiting, so that a later message need not wait for completion.
    on_posted: Callable[[], None] | None = None

    @property
    def reads(self) -> Sequence[np.ndarray]:
        # A shorter message leaves the target's tail unchanged, so the target counts as read too.
        return [spec.array for spec in (self.outgoing, self.incoming) if spec]

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return [self.incoming.array] if self.incoming else []

    @property
    def message_channels(self) -> Sequence[tuple[Communicator, bool, int | None, int | None]]:
        specs = (True, self.outgoing), (False, self.incoming)
        return [(self.team_comm, is_send, spec.tag, spec.rank) for is_send, spec in specs if spec]

    def describe(self) -> str:
        specs = {"send": self.outgoing, "recv": self.incoming}
        return " and ".join(
            f"{name}(count={spec.array.size}, dtype={spec.array.dtype}, "
            f"pe={spec.rank}, tag={spec.tag})"
            for name, spec in specs.items()
            if spec
        )

    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.call(lambda: self.run(lowering.job))

    def run(self, job: Job) -> None:
        if self.team_comm.closed:
            raise ValueError("the team was destroyed")
        channel = get_channel(job, self.team_comm)
        if self.on_posted:
            sides = (RECEIVES, "recv", self.incoming), (SENDS, "send", self.outgoing)
            requests = [channel.post(mode, call, (), *spec) for mode, call, spec in sides if spec]
            self.on_posted()
            for request in requests:
                request.wait()
        else:
            mode = SENDS * bool(self.outgoing) | RECEIVES * bool(self.incoming)
            call = "send" * bool(self.outgoing) + "recv" * bool(self.incoming)
            specs = *(self.outgoing or ()), *(self.incoming or ())
            self.received = channel.transfer(mode, call, None, *specs)
