"""shmemrun's placement and shutdown options in a job that mpiexec starts."""

import os
import shlex
import signal

import pytest
from hosts import MPI_LIBRARIES, run_in_namespaces
from processes import SHMEMRUN


@pytest.mark.parametrize("mpi", MPI_LIBRARIES)
def test_shmemrun_across_hosts_places_binds_and_kills_after_shutdown_timeout(tmp_path, mpi):
    program = "trap '' TERM; echo $RANK $(hostname) $(taskset -cp $$ | cut -d: -f2); sleep 100"
    options = "-H host[0-1]:2 -np 3 --map-by node --bind-to core --shutdown-timeout 0.3 --mca a b"
    script = f"""
        {shlex.join([*SHMEMRUN, *options.split(), "sh", "-c", program])} >{tmp_path}/output &
        until [ $(wc -l <{tmp_path}/output) = 3 ]; do sleep 0.05; kill -0 $! || exit 1; done
        kill $! && wait $!
    """
    result = run_in_namespaces("sh", "-c", script, mpi=mpi)
    assert result.returncode and f"was killed by {signal.SIGKILL.name}" in result.stderr
    assert ("no effect here: --mca a b" in result.stderr) == (mpi == "mpich")
    cpus = sorted(os.sched_getaffinity(0))
    lines = sorted((tmp_path / "output").read_text().splitlines())
    placements = [line.split() for line in lines if line[:1].isdigit()]
    assert [line[:2] for line in placements] == [["0", "host0"], ["1", "host1"], ["2", "host0"]]
    assert placements[0][2] == placements[1][2] == str(cpus[0])
    assert (placements[2][2] != placements[0][2]) == (len(cpus) > 1)
