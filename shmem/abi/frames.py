"""The table in which an exchange of frames lists those that this PE has received.

Its first word is their number, or OVERFLOW. An address and a length follow for each. This PE's own
frame is not copied: it has the address 0, and this PE's rank in place of the length.
"""

from shmem.system.settings import MAX_PES

OVERFLOW = -1
TABLE_WORDS = 1 + 2 * MAX_PES
