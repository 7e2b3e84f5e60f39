"""Starting PEs: the `shmemrun` command, `run()` and the pytest plugin."""

# Every launcher process and every pytest run imports this package, and few call run().
lazy from shmem.launcher.pool.runner import run
lazy from shmem.launcher.pytest.fixture_placement import pe_fixture

__all__ = ["pe_fixture", "run"]
