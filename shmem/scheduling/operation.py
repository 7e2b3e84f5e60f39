"""The operations that make up a public call. Each runs at once, or is lowered into a program."""

import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from shmem.job.communicator import CommLayout, Communicator
from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import may_alias, may_overlap_in_file
from shmem.memory.dtype_gaps import has_gaps, split_at_gaps
from shmem.memory.foreign import view_kernel_arguments
from shmem.program.builder import ProgramBuilder
from shmem.program.encoding import encode_program
from shmem.program.executable import Executable

# From this size the compiled copy saves more than its program costs: see native.memcpy.
_NATIVE_COPY_BYTES = 256 << 10


@dataclass
class LoweringContext:
    """A program under construction."""

    job: Job
    builder: ProgramBuilder = field(default_factory=ProgramBuilder)
    # The graph's identifier on each communicator. Eager calls have none.
    tags: Mapping[Communicator, int] = field(default_factory=dict)
    comms: list[Communicator] = field(default_factory=list)
    non_temporal: Container[int] = ()  # see graph.passes.non_temporal
    steps: int = 0  # operations lowered so far
    shapes: Mapping[Communicator, CommLayout] = field(default_factory=dict)  # see program_cache

    def emit(self, operation: Operation) -> None:
        """Lower `operation`, inside a profiler frame of its own if the profiler is on."""
        self.steps += 1
        if self.job.profiler and operation.is_profiled:
            with self.profile_region(f"{operation.describe()}, step {self.steps}"):
                operation.emit(self)
        else:
            operation.emit(self)

    @contextmanager
    def profile_region(self, name: str) -> Iterator[None]:
        if self.job.profiler is None:
            yield
            return
        region = self.job.profiler.span(name)
        self.builder.keep_alive(region)
        self.builder.call(region.enter_function, *region.arguments)
        yield
        self.builder.call(region.exit_function, *region.arguments)

    def finish(self) -> Executable:
        return Executable(self.job, encode_program(self.builder), self.comms)


class Operation:
    """One validated step of a call. It keeps its arrays alive."""

    is_profiled = True
    # `Footprint` orders operations by these attributes, `reads`, `writes` and `message_channels`.
    is_one_sided = False  # a put, get, atomic or fence
    is_fence = False
    allows_concurrent_access = False  # atomics and waits, which are meant to race with other calls
    may_wait = False  # may block until a put arrives, as any kernel that calls shmem may

    @property
    def message_channels(self) -> Sequence[tuple[Communicator, bool, int | None, int | None]]:
        """The (comm, is_send, tag, rank) of each message. A rank of None matches any member."""
        return ()

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return ()

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return ()

    @property
    def comm(self) -> Communicator | None:
        """The communicator that orders the operation, if it is a collective."""
        return None

    def describe(self) -> str:
        """Return a description. That of a collective is its signature, equal on all members."""
        raise NotImplementedError

    def emit(self, lowering: LoweringContext) -> None:
        """Emit a Python step that calls `run`. A subclass overrides `emit`, `run` or both."""
        lowering.builder.call(lambda: self.run(lowering.job))

    def run(self, job: Job) -> None:
        """Build a program and run it once. Subclasses override this with a faster method."""
        lowering = LoweringContext(job)
        self.emit(lowering)
        lowering.finish().run()


@dataclass(eq=False)
class Copy(Operation):
    """A local copy between arrays of one shape and dtype, which may overlap."""

    target: np.ndarray
    source: np.ndarray
    is_staging: bool = False  # it packs or unpacks another operation's operand

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return (self.source,)

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return (self.target,)

    def describe(self) -> str:
        return f"copy(count={self.source.size}, dtype={self.source.dtype})"

    @property
    def is_flat(self) -> bool:
        """Whether the copy is a single `memmove`."""
        target, source = self.target, self.source
        is_contiguous = target.flags.c_contiguous and source.flags.c_contiguous
        return is_contiguous and not (has_gaps(target.dtype) or may_overlap_in_file(target, source))

    def emit(self, lowering: LoweringContext) -> None:
        if self.is_flat:
            target, source = get_address(self.target), get_address(self.source)
            lowering.builder.copy(target, source, self.source.nbytes)
        else:
            super().emit(lowering)

    def run(self, job: Job) -> None:
        if self.source.nbytes >= _NATIVE_COPY_BYTES and self.is_flat:
            return super().run(job)
        copy_values(self.target, self.source)


def copy_values(target: np.ndarray, source: np.ndarray) -> None:
    """Assign `source` to `target` of equal shape and dtype, with any overlap. Skip dtype gaps."""
    if not source.nbytes:  # NumPy would visit every element of an empty dtype
        return
    # NumPy misses some overlaps between one-dimensional views whose strides differ.
    if may_alias(target, source):
        source = source.copy()
    for target_part, source_part in zip(split_at_gaps(target), split_at_gaps(source), strict=True):
        np.copyto(target_part, source_part)


@dataclass(eq=False)
class HostCall(Operation):
    """A step in Python. It may read and write any array that the user holds."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    instances: ClassVar[weakref.WeakSet[HostCall]] = weakref.WeakSet()

    def __post_init__(self) -> None:
        self.instances.add(self)

    @property
    def reads(self) -> Sequence[np.ndarray]:
        views = view_kernel_arguments(self.arguments)
        return [view for view in views if isinstance(view, np.ndarray)]

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return self.reads

    def describe(self) -> str:
        return f"host_call({getattr(self.function, '__name__', self.function)})"

    def run(self, job: Job) -> None:
        self.function(*self.arguments)
