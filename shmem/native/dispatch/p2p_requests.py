"""The decoding of message calls into request records, and of completed records into results.

Only threads with the GIL use the free list of requests.
"""

from typing import Any

from shmem.abi.executor import C_CONTIGUOUS, WRITEABLE
from shmem.abi.layout import WORD, PeState
from shmem.abi.p2p import (
    ANY_PE,
    ANY_TAG,
    CANCELLED,
    CHECKED,
    HAS_ITEMS,
    HELD,
    HOLDS,
    ITEMSIZE_SHIFT,
    LOADS,
    MPI_RULES,
    NULL_PE,
    OBJECT,
    OBJECT_DTYPE,
    PEEKS,
    RECEIVES,
    REMOTE,
    REQUEST_PAYLOAD_BYTES,
    REQUEST_PAYLOAD_OFFSET,
    SENDS,
    SYNCHRONOUS,
    CommInfo,
    EndpointState,
    MessageStatus,
)
from shmem.native.cpython import (
    as_array,
    as_dtype,
    call_function,
    clear_error,
    decref,
    dict_item,
    from_word,
    get_buffer,
    get_item,
    get_length,
    get_type,
    is_subtype,
    list_item,
    list_size,
    make_bytes,
    make_tuple,
    new_reference,
    read_argument,
    release_buffer,
    to_word,
    try_unpickle,
)
from shmem.native.dispatch.aliasing import has_overlap, may_map_one_file
from shmem.native.dispatch.arguments import (
    get_valid_size,
    is_fast_path_blocked,
    read_index,
    read_integer,
    read_part,
)
from shmem.native.dispatch.buffer_specs import (
    as_spec,
    decode_spec,
    select_blocks,
)
from shmem.native.intrinsics import (
    alloca_words,
    alloca_zeroed,
    as_words,
    call_pointer,
    free,
    get_runtime,
    load_acquire,
    make_accessor,
    memmove,
)
from shmem.native.p2p_matching import allocate_payload, start_receive
from shmem.native.p2p_progress import lock_endpoint, start_send, unlock_endpoint
from shmem.native.p2p_queues import (
    as_endpoint,
    as_request,
    copy_items,
    get_peer,
    pop_record,
    push_record,
)
from shmem.native.toolchain import export, native

as_comm_info = make_accessor(CommInfo)
_as_status = make_accessor(MessageStatus)

_FREE_REQUESTS = EndpointState.free_requests.offset
_FINALIZED = PeState.finalized.offset
_INVALID = NULL_PE - 1
# The indices of a call's arguments. Each spec is an array, a PE and a tag.
COMM_INFO, _MODE, CALL, OPTION, _FIRST_SPEC, _SECOND_SPEC = 0, 1, 2, 3, 4, 7
_MAX_COPIED_FRAME_BYTES = 128 << 10  # up to here, a copy takes less time than a view's wrapper


@native
def has_finalized(endpoint: Any, pe: int) -> bool:
    return bool(load_acquire(get_peer(endpoint, pe).state + _FINALIZED))


@export
def read_selector(value: int, mode: int) -> int:
    """Return a rank or tag, a wildcard, NULL_PE or _INVALID."""
    index = read_index(value)
    if index >= 0:
        return index
    if not mode & MPI_RULES:
        return ANY_PE if value == get_runtime().none else _INVALID
    address = alloca_words()
    return as_words(address)[0] if read_integer(value, NULL_PE, ANY_PE, address) else _INVALID


@native
def _read_frame(endpoint_address: int, frame: int, record: Any) -> bool:
    record.array = new_reference(frame)
    if get_type(frame) != get_runtime().list:
        pair = alloca_words()
        record.capacity = record.part_stop = read_part(frame, pair)
        record.data = as_words(pair)[0]
        return True
    pairs = allocate_payload(endpoint_address, 2 * WORD * list_size(frame))
    for index in range(list_size(frame) if pairs else 0):
        record.capacity += read_part(list_item(frame, index), pairs + 2 * WORD * index)
    record.allocation = record.next_part = pairs
    record.part_stop = 0
    record.mode |= SYNCHRONOUS  # only fragments gather parts
    return bool(pairs)


@native
def _read_array(array: int, record: Any) -> bool:
    size = get_valid_size(array, C_CONTIGUOUS | (WRITEABLE if record.mode & RECEIVES else 0))
    if size >= 0:
        record.array, record.data = new_reference(array), as_array(array).data
        record.capacity = size * as_dtype(as_array(array).dtype).itemsize
    return bool(size >= 0)


@native
def _find_code(comm_info: Any, key: int) -> int:
    if key != comm_info.last_key:
        key_id = from_word(key)
        code = dict_item(comm_info.datatype_codes, key_id) if key_id else 0
        decref(key_id)
        if code == 0:
            return 0
        comm_info.last_key, comm_info.last_code = key, code
    return int(comm_info.last_code)


@export
def read_mpi_buffer(comm_info_address: int, value: int, address: int) -> int:
    """Decode a buffer specification. Return its dtype code, or 0 to fall back."""
    record, spec_address = as_request(address), alloca_words()
    decode_spec(spec_address, value, record.mode & RECEIVES)
    spec = as_spec(spec_address)
    if get_length(value) > 0 and get_item(value, 0) == get_runtime().none:
        spec.data = spec.length = 0
    code = _find_code(as_comm_info(comm_info_address), spec.key)
    nbytes = select_blocks(spec_address, to_word(code) >> ITEMSIZE_SHIFT, 1) if code else -1
    if nbytes < 0:
        decref(spec.owner)
        return 0
    record.array, record.data, record.capacity = spec.owner, spec.data, nbytes
    return int(code)


@native
def _read_operand(comm_info_address: int, value: int, address: int) -> bool:
    comm_info, record, code = as_comm_info(comm_info_address), as_request(address), 0
    if _read_array(value, record):
        code = dict_item(comm_info.dtype_codes, as_array(value).dtype)
    elif record.mode & MPI_RULES:
        code = read_mpi_buffer(comm_info_address, value, address)
        if code == 0 and comm_info.stage_items:
            arguments = alloca_zeroed()
            words = as_words(arguments)
            words[0], words[1], words[2] = comm_info.strided_context, value, address
            code = call_pointer(comm_info.stage_items, arguments)
    record.dtype, record.part_stop = to_word(code) if code else 0, record.capacity
    return bool(code)


@export
def init_request(comm_info_address: int, spec_address: int, mode: int, address: int) -> int:
    """Fill the RequestState at `address` from a call's array, PE and tag. Return 0 to fall back."""
    runtime, comm_info = get_runtime(), as_comm_info(comm_info_address)
    endpoint, spec = as_endpoint(comm_info.endpoint), as_words(spec_address)
    record = as_request(address)
    rank, tag = read_selector(spec[1], mode), read_selector(spec[2], mode)
    record.mode, record.context, record.tag, record.pe = mode, comm_info.context, tag, rank
    record.data = record.capacity = record.nbytes = record.allocation = record.offset = 0
    record.array = record.transferred = record.peer_request = record.participants = 0
    record.exchanged_bytes = 0
    record.dtype = record.sent_dtype = OBJECT_DTYPE
    record.done = rank == NULL_PE
    lowest = ANY_PE if mode & RECEIVES else 0
    if mode & HELD:
        record.held_message = tag
    elif not lowest <= tag <= comm_info.max_tag:
        return 0
    if rank == NULL_PE:
        record.tag = ANY_TAG
        return 1
    if not lowest <= rank < comm_info.size:
        return 0
    if rank >= 0:
        record.pe = as_words(comm_info.members)[rank]
        if not get_peer(endpoint, record.pe).is_remote:
            record.mode &= ~REMOTE
    if not (mode & (OBJECT | PEEKS | HOLDS) or _read_operand(comm_info_address, spec[0], address)):
        return 0
    if mode & RECEIVES:
        return 1
    # MPI programs leave messages to finished ranks unreceived, which MPI libraries tolerate.
    if not mode & MPI_RULES and has_finalized(endpoint, record.pe):
        return 0
    if mode & OBJECT and not _read_frame(comm_info.endpoint, spec[0], record):
        return 0
    record.nbytes, record.sent_dtype = record.capacity, record.dtype
    is_contiguous = record.allocation == 0 and not record.mode & HAS_ITEMS
    if runtime.segment_start <= record.data < runtime.segment_end:
        record.offset = record.data - runtime.segment_start
    elif mode & SYNCHRONOUS and is_contiguous and record.nbytes <= REQUEST_PAYLOAD_BYTES:
        memmove(address + REQUEST_PAYLOAD_OFFSET, record.data, record.nbytes)
        record.offset = address + REQUEST_PAYLOAD_OFFSET - runtime.segment_start
    return 1


@export
def release_request(endpoint_address: int, address: int) -> int:
    if address:
        array, allocation = as_request(address).array, as_request(address).allocation
        push_record(endpoint_address + _FREE_REQUESTS, address)
        if allocation:
            free(allocation)
        decref(array)
    return 0


@native
def is_call_blocked(endpoint: Any, mode: int) -> bool:
    """MPI has no streams, so its calls do not wait for their tasks."""
    if endpoint.is_closed or as_words(get_runtime().failure_reporter)[0]:
        return True
    return not mode & CHECKED and is_fast_path_blocked(mode & MPI_RULES != 0)


@native
def _overlaps_target(start: int, nbytes: int, receive: Any) -> bool:
    if receive.mode & HAS_ITEMS:
        span_bytes = receive.span_stop - receive.span_start
        return bool(has_overlap(start, nbytes, receive.span_start, span_bytes))
    return bool(has_overlap(start, nbytes, receive.data, receive.capacity))


@native
def _may_alias(source: Any, target: Any) -> bool:
    if source.capacity == 0 or target.capacity == 0:
        return False
    if _overlaps_target(source.data, source.capacity, target):
        return True
    ndarray = get_runtime().ndarray
    if source.mode & CHECKED or not get_type(source.array) == get_type(target.array) == ndarray:
        return False
    return bool(may_map_one_file(source.array, target.array))


@native
def _pair_requests(send_address: int, receive: Any) -> None:
    """Prepare the two requests of one call. Pack strided items that the receive may overwrite."""
    send = as_request(send_address)
    receive.exchanged_bytes = send.nbytes
    span_bytes = send.span_stop - send.span_start
    if send.mode & HAS_ITEMS and _overlaps_target(send.span_start, span_bytes, receive):
        copy_items(send_address, 0, send.data, send.nbytes)
        send.mode &= ~HAS_ITEMS


@export
def start_requests(comm_info: int, arguments: int, requests: int) -> int:
    """Start a call's send and receive, and store their addresses. Return 0 to fall back."""
    endpoint_address = as_comm_info(comm_info).endpoint
    mode = read_argument(arguments, _MODE) | as_comm_info(comm_info).mode
    if is_call_blocked(as_endpoint(endpoint_address), mode):
        return 0
    send = receive = 0
    spec, is_eligible = arguments + WORD * _FIRST_SPEC, 1
    if mode & SENDS:
        send = pop_record(endpoint_address + _FREE_REQUESTS)
        is_eligible = init_request(comm_info, spec, mode & ~RECEIVES, send) if send else 0
        spec = arguments + WORD * _SECOND_SPEC
    if mode & RECEIVES and is_eligible:
        receive = pop_record(endpoint_address + _FREE_REQUESTS)
        is_eligible = init_request(comm_info, spec, mode & ~SENDS, receive) if receive else 0
        if is_eligible and send and _may_alias(as_request(send), as_request(receive)):
            is_eligible = 0
    if not is_eligible:
        release_request(endpoint_address, send)
        release_request(endpoint_address, receive)
        return 0
    if send and receive:
        _pair_requests(send, as_request(receive))
    get_runtime().message_hits += not mode & CHECKED
    lock_endpoint(endpoint_address)
    if send and not as_request(send).done:
        start_send(endpoint_address, send)
    if receive and not as_request(receive).done:
        start_receive(endpoint_address, receive)
    unlock_endpoint(endpoint_address)
    as_words(requests)[0], as_words(requests)[1] = send, receive
    return 1


@native
def is_status(endpoint: Any, value: int) -> bool:
    """Return whether `value` is None or a MessageStatus."""
    return value == get_runtime().none or is_subtype(get_type(value), endpoint.status_type) != 0


@export
def fill_status(comm_info_address: int, address: int, status_object: int) -> int:
    comm_info, record, view = as_comm_info(comm_info_address), as_request(address), alloca_zeroed()
    if get_buffer(status_object, view, 0):
        clear_error()
        return 0
    status = _as_status(as_words(view)[0])
    status.source, status.tag, status.count = record.pe, record.tag, record.nbytes
    status.error, status.dtype_code = 0, record.sent_dtype
    status.is_cancelled = record.mode & CANCELLED != 0
    for rank in range(comm_info.size):
        if as_words(comm_info.members)[rank] == record.pe:
            status.source = rank
            break
    release_buffer(view)
    return 0


@export
def call_with_words(run_in_frame: int, function: int, first: int, second: int, third: int) -> int:
    """Return `function(first, second, third)`, of which the last two are integers.

    Unless `run_in_frame` is 0, it makes the call.
    """
    arguments, result = alloca_words(), 0
    values = as_words(arguments)
    values[0], values[1], values[2], values[3] = (
        function,
        first,
        from_word(second),
        from_word(third),
    )
    if values[2] and values[3]:
        if run_in_frame:
            result = call_function(run_in_frame, arguments, 4, 0)
        else:
            result = call_function(function, arguments + WORD, 3, 0)
    decref(values[2])
    decref(values[3])
    return int(result)


@export
def take_frame(endpoint_address: int, address: int, mode: int) -> int:
    """Return the payload of an OBJECT receive: as `bytes` if it is small, else without a copy."""
    endpoint, record = as_endpoint(endpoint_address), as_request(address)
    if mode & LOADS and record.allocation:
        value = alloca_words()
        as_words(value)[0] = try_unpickle(0, record.allocation, record.nbytes)
        if as_words(value)[0]:
            result = make_tuple(value, 1)
            decref(as_words(value)[0])
            return int(result)
    if record.nbytes <= _MAX_COPIED_FRAME_BYTES or record.allocation == 0:
        return int(make_bytes(record.allocation, record.nbytes if record.allocation else 0))
    payload, record.allocation = record.allocation, 0
    return int(call_with_words(0, endpoint.wrap_payload, endpoint.owner, payload, record.nbytes))
