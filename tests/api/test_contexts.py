import numpy as np
import pytest

import shmem

pytestmark = pytest.mark.multi_host(3)


@pytest.mark.pes(3)
def test_context_of_team_uses_team_ranks():
    pe, array = shmem.my_pe(), shmem.zeros(3, int)
    team = shmem.TEAM_WORLD.split_strided(2, -2, 2)  # PEs 2 and 0
    if team:
        with team.create_ctx(shmem.CTX_PRIVATE | shmem.CTX_NOSTORE) as ctx:
            partner = 1 - team.my_pe()
            shmem.put(array, np.array([10 + pe]), partner, ctx=ctx)
            shmem.atomic_add(array[1:2], 1, 0, ctx)
            shmem.signal_op(array[2:], 5, shmem.SIGNAL_SET, 1, ctx)
            ctx.fence()
            assert shmem.g(array[:1], partner, ctx) == 10 + pe
            assert ctx.get_team() == team
            with pytest.raises(ValueError, match="from 0 to 1"):
                shmem.p(array[:1], 1, 2, ctx)
        with pytest.raises(ValueError, match="context is invalid"):
            shmem.p(array[:1], 1, 0, ctx)
    shmem.barrier_all()
    assert array.tolist() == [[12, 0, 5], [0, 0, 0], [10, 2, 0]][pe]


@pytest.mark.pes(1)
def test_context_after_destroy_raises():
    team = shmem.TEAM_WORLD.split_strided()
    ctx = shmem.Ctx.create(team=team)
    assert shmem.Ctx(ctx) == ctx != shmem.CTX_DEFAULT
    team.destroy()
    assert ctx == shmem.CTX_INVALID == shmem.Ctx()
    for use in (ctx.get_team, team.my_pe):
        with pytest.raises(RuntimeError):
            use()
    for kind, predefined in ((shmem.Ctx, shmem.CTX_DEFAULT), (shmem.Team, shmem.TEAM_WORLD)):
        alias = kind(predefined)
        alias.destroy()
        predefined.destroy()
        assert predefined and not alias
    with pytest.raises(ValueError, match="options"):
        shmem.Ctx.create(8)
    with pytest.raises(TypeError, match="Ctx"):
        shmem.quiet(0)
