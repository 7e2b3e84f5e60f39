"""The call table, which maps the key of an eager collective or kernel call to its program.

Fast paths handle only valid calls that the table has, and fall back with no effect otherwise.
Python then reports the argument error, or runs the call and inserts it.
"""

from shmem.abi.executor import CALL_TABLE_SLOTS, CallTableSlot
from shmem.abi.layout import WORD
from shmem.native.cpython import (
    append_item,
    get_bytes_data,
    get_bytes_size,
    list_item,
    list_size,
    new_reference,
    set_list_item,
)
from shmem.native.intrinsics import as_words, get_runtime, make_accessor
from shmem.native.toolchain import export, native

as_slot = make_accessor(CallTableSlot)
_SLOT_BYTES = WORD * len(CallTableSlot._fields_)


@native
def find_slot(key_address: int, key_length: int) -> int:
    """Return the address of the slot with this key, or of the empty slot where it belongs."""
    key, index = as_words(key_address), 0
    for position in range(key_length):
        index = 33 * index + key[position]
    index = (index * 0x2545F4914F6CDD1D) >> 40
    while True:
        address = get_runtime().call_table + (index & (CALL_TABLE_SLOTS - 1)) * _SLOT_BYTES
        slot = as_slot(address)
        if slot.key == 0:
            return int(address)
        if slot.key_length == key_length:
            position = 0
            # The early exit keeps the loads scalar: a vector load stalls on recent stores.
            while position < key_length and as_words(slot.key)[position] == key[position]:
                position += 1
            if position == key_length:
                return int(address)
        index += 1


@export
def fill_slot(self: int, arguments: int, n_arguments: int) -> int:
    """fill_slot(programs, key, binder, program): insert a new key, and append to `programs`."""
    values = as_words(arguments)
    key, key_length = get_bytes_data(values[1]), get_bytes_size(values[1]) // WORD
    slot = as_slot(find_slot(key, key_length))
    if slot.key == 0:
        if append_item(values[0], values[3]):
            return 0
        slot.key, slot.key_length = key, key_length
        slot.binder, slot.program = get_bytes_data(values[2]), values[3]
    return new_reference(get_runtime().none)


@export
def retire_slot(self: int, arguments: int, n_arguments: int) -> int:
    """retire_slot(programs, key): remove a key, if present, and replace its program with None."""
    programs, key = as_words(arguments)[0], as_words(arguments)[1]
    slot = as_slot(find_slot(get_bytes_data(key), get_bytes_size(key) // WORD))
    slot.key_length = -1  # matches no key, but the slot stays occupied so that probes continue
    for index in range(list_size(programs) - 1, -1, -1):
        if list_item(programs, index) == slot.program:
            set_list_item(programs, index, new_reference(get_runtime().none))
            break
    return new_reference(get_runtime().none)
