"""The table of settings and the limits. Nothing else reads a SHMEM_* tuning variable."""

# ruff: noqa: RUF009  (`_make_field` returns a dataclass field)

import math
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

MAX_PES = 256
MAX_HEAP_SIZE = 1 << 40
# Every PE maps all heaps contiguously, and this much is always free in a 47-bit address space.
MAX_SEGMENT_SIZE = 32 << 40

_SIZE = re.compile(
    r"(?P<whole>\d{0,30})(?:\.(?P<decimals>\d{0,30}))?\s*(?:(?P<unit>[kmgt])i?)?b?", re.ASCII
)


def parse_size(size: str | int) -> int:
    """Return the bytes in `512M`, `1g`, `1.5GiB`, `1 GB` or `4096`. Units are powers of 1024."""
    if not isinstance(size, str):
        if operator.index(size) < 0:
            raise ValueError(f"a size cannot be negative, got {size}")
        return operator.index(size)
    match = _SIZE.fullmatch(size.strip().lower())
    if not match or not (match["whole"] or match["decimals"]):
        raise ValueError(f"{size!r} is not a size; write it like 4096, 512M or 1.5GiB")
    decimals = match["decimals"] or ""
    unit = 1024 ** " kmgt".index(match["unit"] or " ")
    nbytes, remainder = divmod(int(match["whole"] + decimals) * unit, 10 ** len(decimals))
    if remainder and unit == 1:
        raise ValueError(f"{size!r} is not a whole number of bytes; is the unit missing?")
    return nbytes + bool(remainder)


def parse_heap_size(size: str | int) -> int:
    """Parse `size` as `parse_size` does, and check the limits of one PE's heap."""
    nbytes = parse_size(size)
    if not 0 < nbytes <= MAX_HEAP_SIZE:
        raise ValueError(f"a heap holds from 1 byte to {MAX_HEAP_SIZE >> 40} TiB, got {size!r}")
    return nbytes


def parse_seconds(text: str) -> float:
    """Parse a positive duration such as `30`, `0.5s` or `inf`."""
    try:
        seconds = float(text.strip().lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return seconds


def _parse_timeout(text: str) -> float | None:
    if text.lower() in ("none", "0"):
        return None
    seconds = parse_seconds(text)
    return seconds if math.isfinite(seconds) else None


def _parse_directory(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _get_default_cache_dir() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shmem")


def _make_field(parse: Callable[[str], Any], default: str | Callable[[], str], help: str) -> Any:
    """Return a field of `Settings`. `default` has the syntax of the environment variable."""
    default_text = default if callable(default) else lambda: default
    return field(
        default_factory=lambda: parse(default_text()),
        metadata={"parse": parse, "default": default_text, "help": help},
    )


@dataclass(frozen=True)
class Settings:
    """Each field is set by the variable SHMEM_<FIELD NAME>."""

    symmetric_size: int = _make_field(parse_heap_size, "1GiB", "size of each PE's symmetric heap")
    bootstrap_timeout: float = _make_field(parse_seconds, "120", "seconds for all PEs to arrive")
    timeout: float | None = _make_field(_parse_timeout, "none", "seconds that one wait may last")
    slow_wait_notice: float = _make_field(
        parse_seconds, "60", "seconds after which a wait says who it waits for"
    )
    cache_dir: Path = _make_field(
        _parse_directory, _get_default_cache_dir, "where compiled code is kept"
    )
    trace_buffer: Path | None = _make_field(
        lambda text: Path(text) if text else None,
        "",
        "where PEs record timelines; `shmemrun --trace` sets it",
    )
    tile_size: int = _make_field(parse_size, "0", "bytes staged per synchronisation; 0 chooses")
    direct_size: int = _make_field(
        parse_size, "0", "bytes above which heap arrays are read in place; 0 chooses"
    )
    streaming_size: int = _make_field(
        parse_size, "0", "bytes written by one call from which results bypass the cache; 0 chooses"
    )
    sliced_size: int = _make_field(
        parse_size, "0", "bytes above which PEs share out a reduction; 0 chooses"
    )


def _read_variables() -> Iterator[tuple[Field, str, str]]:
    """Yield each setting with the name and the text of its variable. Empty counts as unset."""
    for setting in fields(Settings):
        variable = f"SHMEM_{setting.name.upper()}"
        yield setting, variable, os.environ.get(variable, "").strip()


def load_settings() -> Settings:
    values = {}
    for setting, variable, text in _read_variables():
        try:
            values[setting.name] = setting.metadata["parse"](text or setting.metadata["default"]())
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None
    return Settings(**values)


def describe_settings() -> Iterator[tuple[str, str, str, str]]:
    """Yield the variable, the unparsed value, the default and the meaning of each setting."""
    for setting, variable, text in _read_variables():
        default = setting.metadata["default"]()
        yield variable, text or default, default, setting.metadata["help"]
