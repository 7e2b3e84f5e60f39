"""`MPI.pickle`, through which programs choose how objects are serialized."""

import os
import pickle as standard_pickle
from collections.abc import Callable, Iterable
from typing import Any

from shmem.abi.p2p import LOADS, OBJECT, RECEIVES
from shmem.mpi4py.memory import buffer
from shmem.scheduling.serialization import deserialize, serialize

__all__ = ["Pickle", "pickle"]

_PROTOCOL = int(os.environ.get("MPI4PY_PICKLE_PROTOCOL", standard_pickle.HIGHEST_PROTOCOL))
_THRESHOLD = int(os.environ.get("MPI4PY_PICKLE_THRESHOLD", 256 << 10))
_OUT_OF_BAND_PROTOCOL = 5


class Pickle:
    """Programs replace the serializer with `MPI.pickle.__init__(dumps, loads)`."""

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps: Callable[..., bytes] = dumps or standard_pickle.dumps
        self._loads: Callable[..., Any] = loads or standard_pickle.loads
        self.PROTOCOL, self.THRESHOLD = protocol, threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_standard = self._dumps is standard_pickle.dumps
        self._protocol = _PROTOCOL if protocol is None and is_standard else protocol
        is_highest = self._protocol in (-1, standard_pickle.HIGHEST_PROTOCOL)
        is_default = is_standard and is_highest and self._loads is standard_pickle.loads
        # What the communicators use: see `scheduling.serialization`.
        self._dump_frame: Callable[[Any], Any] = serialize if is_default else self._dump_bytes
        self._load_frame = deserialize if self._loads is standard_pickle.loads else self._loads
        self._receive_mode = RECEIVES | OBJECT | LOADS * (self._load_frame is deserialize)

    @property
    def THRESHOLD(self) -> int:
        """The size in bytes from which `dumps_oob` leaves a buffer out of the pickle."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _THRESHOLD if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def _dump_bytes(self, obj: Any) -> bytes:
        return bytes(memoryview(self.dumps(obj)))

    def loads(self, data: Any) -> Any:
        return self._loads(data)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        buffers = []

        def is_in_band(data: standard_pickle.PickleBuffer) -> bool:
            if data.raw().nbytes < self._threshold:
                return True
            buffers.append(buffer(data.raw()))
            return False

        protocol = max(self._protocol or 0, _OUT_OF_BAND_PROTOCOL)
        return self._dumps(obj, protocol, buffer_callback=is_in_band), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self._loads(data, buffers=buffers)


pickle = Pickle()
