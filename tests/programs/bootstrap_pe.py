"""Run the bootstrap and print the outcome. Usage: ADDRESS PE N_PES SIZE TIMEOUT ROUNDS."""

import os
import signal
import sys

from shmem.bootstrap import protocol
from shmem.bootstrap.environment import resolve_rank_info
from shmem.bootstrap.session import BootstrapRequest, run_bootstrap

signal.signal(signal.SIGINT, signal.default_int_handler)
pe, n_pes, size, timeout, rounds = map(int, sys.argv[2:])
decode = protocol.decode_message


def decode_and_report(data):
    if isinstance(message := decode(data), protocol.JoinAck) and rounds == 1:
        print("acknowledged", flush=True)
    return message


protocol.decode_message = decode_and_report
try:
    for iteration in range(rounds):
        rank = (pe + iteration) % n_pes
        rank_info = resolve_rank_info(rank, n_pes, sys.argv[1])
        result = run_bootstrap(BootstrapRequest(rank_info, size, size * n_pes, timeout))
        assert result.pids[rank] == os.getpid() and not os.path.exists(result.segment.path)
    print("joined")
except BaseException as error:
    print(type(error).__name__, error)
