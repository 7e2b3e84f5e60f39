"""The hash tables of posted receives and unexpected messages. The caller holds the endpoint's lock.

Both kinds of record are keyed by context, tag and PE. Those with one key stay in insertion order.
"""

from ctypes import sizeof

from shmem.abi.p2p import INITIAL_BUCKET_COUNT, LinkedList, MatchTable, PacketHeader, RequestState
from shmem.native.intrinsics import free, make_accessor
from shmem.native.p2p_queues import append_record, as_request, get_next, unlink_record
from shmem.native.toolchain import export, external, native

_calloc = external("calloc", 2)
_as_table = make_accessor(MatchTable)
_BUCKET_BYTES = sizeof(LinkedList)
_GROWTH_FACTOR = 4

# An unexpected message starts like a RequestState, up to `done`. Its packet has the remaining key.
UNEXPECTED_HEADER_BYTES = RequestState.done.offset
assert UNEXPECTED_HEADER_BYTES + PacketHeader.context.offset == RequestState.context.offset
assert UNEXPECTED_HEADER_BYTES + PacketHeader.tag.offset == RequestState.tag.offset


@native
def _find_bucket(table_address: int, context: int, tag: int, pe: int) -> int:
    table = _as_table(table_address)
    mixed = (context + tag) * 0x2545F4914F6CDD1D + pe
    mixed = (mixed ^ mixed >> 32) * 0x2545F4914F6CDD1D
    return table.buckets + (mixed >> 32 & (table.bucket_count - 1)) * _BUCKET_BYTES


@native
def _find_own_bucket(table_address: int, address: int) -> int:
    record = as_request(address)
    return _find_bucket(table_address, record.context, record.tag, record.pe)


@native
def is_empty(table_address: int) -> bool:
    return bool(_as_table(table_address).record_count == 0)


@export
def find_record(table_address: int, context: int, tag: int, pe: int) -> int:
    """Return the first record with exactly this key, or 0."""
    address = get_next(_find_bucket(table_address, context, tag, pe))
    while address:
        record = as_request(address)
        if (record.pe == pe) & (record.context == context) & (record.tag == tag):
            break
        address = record.next
    return address


@native
def choose_older(first: int, second: int) -> int:
    """Return the record that was inserted earlier. 0 stands for no record."""
    if first == 0 or (second != 0 and as_request(second).sequence < as_request(first).sequence):
        return second
    return first


@export
def grow_table(table_address: int) -> int:
    """Rehash into more buckets. If calloc fails, the table stays valid with longer chains."""
    table = _as_table(table_address)
    old_buckets, old_count = table.buckets, table.bucket_count
    new_buckets = _calloc(old_count * _GROWTH_FACTOR, _BUCKET_BYTES)
    if new_buckets == 0:
        return 0
    table.buckets, table.bucket_count = new_buckets, old_count * _GROWTH_FACTOR
    for index in range(old_count):
        record = get_next(old_buckets + index * _BUCKET_BYTES)
        while record:
            next_record = get_next(record)
            append_record(_find_own_bucket(table_address, record), record)
            record = next_record
    if old_count > INITIAL_BUCKET_COUNT:  # Python owns the initial buckets
        free(old_buckets)
    return 0


@export
def insert_record(table_address: int, record: int) -> int:
    table = _as_table(table_address)
    append_record(_find_own_bucket(table_address, record), record)
    as_request(record).sequence = table.insertion_count
    table.insertion_count += 1
    table.record_count += 1
    if table.record_count > table.bucket_count:
        grow_table(table_address)
    return 0


@export
def remove_record(table_address: int, record: int) -> int:
    """Return whether the table held `record`."""
    bucket = previous = _find_own_bucket(table_address, record)
    while get_next(previous) != record:
        previous = get_next(previous)
        if previous == 0:
            return 0
    unlink_record(bucket, previous, record)
    _as_table(table_address).record_count -= 1
    return 1


@export
def free_table(table_address: int, owns_records: int) -> int:
    table = _as_table(table_address)
    for index in range(table.bucket_count if owns_records else 0):
        record = get_next(table.buckets + index * _BUCKET_BYTES)
        while record:
            next_record = get_next(record)
            free(record)
            record = next_record
    if table.bucket_count > INITIAL_BUCKET_COUNT:
        free(table.buckets)
    return 0
