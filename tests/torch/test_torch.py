"""The torch.distributed backend's calls, against Gloo's, and its errors."""

import gc
import time
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed import ReduceOp  # noqa: E402
from torch_groups import make_tensor, open_process_group  # noqa: E402

import shmem  # noqa: E402
import shmem.torch  # noqa: E402


def make_collective_calls(make, rank, size):
    """Return the name and arguments of each call. `make(seed, rows)` returns a tensor."""
    last = size - 1

    def make_tensor_list(seed):
        return [make(seed + peer, 2) for peer in range(size)]

    sent = [(rank + 2 * peer) % 3 for peer in range(size)]
    received = [(peer + 2 * rank) % 3 for peer in range(size)]
    return [
        ("all_reduce", [make(1, 2)], {}),
        ("all_reduce_coalesced", [[make(1, 2), make(2, 3)]], {}),
        ("broadcast", [make(1, 2)], {"group_src": last}),
        ("all_gather", [make_tensor_list(1), make(9, 2)], {}),
        (
            "all_gather_coalesced",
            [[[t, make(7, 1)] for t in make_tensor_list(1)], [make(8, 2), make(9, 1)]],
            {},
        ),
        ("all_gather_single", [make(1, 2 * size), make(2, 2)], {}),
        ("reduce_scatter", [make(9, 2), make_tensor_list(1)], {}),
        ("reduce_scatter_single", [make(1, 2), make(2, 2 * size)], {}),
        ("all_to_all", [make_tensor_list(1), make_tensor_list(5)], {}),
        ("all_to_all_single", [make(1, 2 * size), make(2, 2 * size)], {}),
        ("all_to_all_single", [make(1, sum(received)), make(2, sum(sent)), received, sent], {}),
        (
            "gather",
            [make(9, 2), make_tensor_list(1) if rank == last else None],
            {"group_dst": last},
        ),
        (
            "scatter",
            [make(9, 2), make_tensor_list(1) if rank == last else None],
            {"group_src": last},
        ),
        ("barrier", [], {}),
    ]


def make_strided(tensor):
    """Return the same values, transposed in memory and with gaps."""
    view = tensor.new_ones(tensor.shape[1], 2 * tensor.shape[0] + 1).T[1::2]
    return view.copy_(tensor)


@pytest.mark.pes(3)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("dtype", "columns", "is_gapped"),
    [
        (torch.float32, 5, False),
        (torch.float32, 5, True),
        (torch.float32, 0, False),
        (torch.float32, 30_001, False),
        (torch.bfloat16, 5, True),
        (torch.float16, 5, False),
        (torch.int64, 5, False),
        (torch.bool, 5, False),
    ],
    ids=str,
)
def test_collectives_equal_gloo(tmp_path, dtype, columns, is_gapped):
    def make_contiguous(seed, rows):
        return make_tensor(seed, (rows, columns), dtype)

    def make_tested_tensor(seed, rows):
        return (
            make_strided(make_contiguous(seed, rows)) if is_gapped else make_contiguous(seed, rows)
        )

    with open_process_group(tmp_path) as (rank, size):
        gloo = dist.new_group(backend="gloo")
        expected = make_collective_calls(make_contiguous, rank, size)
        for name, arguments, options in expected:
            getattr(dist, name)(*arguments, **options, group=gloo)
        for async_op in (False, True):
            calls = make_collective_calls(make_tested_tensor, rank, size)
            works = [getattr(dist, n)(*a, **o, async_op=async_op) for n, a, o in calls]
            for work in reversed(works if async_op else []):
                work.wait()
            for (name, arguments, _), (_, expected_arguments, _) in zip(
                calls, expected, strict=True
            ):
                torch.testing.assert_close(arguments, expected_arguments, rtol=0, atol=0, msg=name)


@pytest.mark.pes(3)
def test_operators_subgroups_and_object_collectives_are_correct(tmp_path):
    with open_process_group(tmp_path) as (rank, size):
        gloo = dist.new_group(backend="gloo")
        cases = [(op, torch.float32) for op in ("AVG", "PRODUCT", "MIN", "MAX")]
        cases += [(op, torch.int32) for op in ("BAND", "BOR", "BXOR")] + [("SUM", torch.complex64)]
        for name, dtype in cases:
            op = getattr(ReduceOp, name)
            allreduced, rooted, expected = (make_tensor(1, (7,), dtype) for _ in range(3))
            dist.all_reduce(allreduced, op)
            dist.reduce(rooted, 1, op)
            dist.all_reduce(expected, op, gloo)
            torch.testing.assert_close(allreduced, expected)
            torch.testing.assert_close(
                rooted, expected if rank == 1 else make_tensor(1, (7,), dtype)
            )

        pair = dist.new_group([0, 2])
        tensor = torch.tensor([10**rank])
        if rank != 1:
            dist.all_reduce(tensor, group=pair)
            dist.destroy_process_group(pair)
        assert tensor.item() == (10 if rank == 1 else 101)

        uneven = [torch.zeros(peer) for peer in range(size)]
        dist.all_gather(uneven, torch.full((rank,), float(rank)))
        assert [tensor.tolist() for tensor in uneven] == [[], [1], [2, 2]]

        in_place = [torch.tensor([rank + 10 * peer]) for peer in range(size)]
        dist.reduce_scatter(in_place[-1], in_place)
        assert in_place[-1].item() == 3 + 30 * rank

        objects, gathered, one = [None] * size, [None] * size, [None]
        dist.all_gather_object(objects, "x" * rank)
        dist.gather_object({rank}, gathered if rank == 1 else None, 1)
        dist.scatter_object_list(one, ["a", "bb", None] if rank == 0 else None, 0)
        assert objects == ["", "x", "xx"] and one == [["a", "bb", None][rank]]
        assert gathered == ([{0}, {1}, {2}] if rank == 1 else [None] * size)
        dist.broadcast_object_list(one, 1)
        assert one == ["bb"]

        tensor, world = torch.tensor(rank), dist.group.WORLD
        for work in world.broadcast(tensor, 2), world.allreduce(tensor), world.barrier():
            work.wait()
        assert tensor.item() == 6


@pytest.mark.pes(3)
def test_point_to_point_calls_are_correct(tmp_path):
    with open_process_group(tmp_path) as (rank, size):
        left, right = (rank - 1) % size, (rank + 1) % size
        for count in (0, 3, 100_000):
            source = torch.arange(2 * count).view(count, 2) + rank
            target = make_strided(torch.zeros_like(source))
            batch = [dist.P2POp(dist.isend, source, right), dist.P2POp(dist.irecv, target, left)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            assert torch.equal(target, source - rank + left)

        # Neither the tensor nor the handle is kept, and the memory would be unmapped.
        dist.isend(torch.full((10_000_000,), float(rank)), right, tag=5)
        gc.collect()
        dist.barrier()
        target = torch.empty(10_000_000)
        assert dist.recv(target, tag=5) == left and (target == left).all()

        objects = [None]
        dist.send_object_list([("from", rank)], right)
        dist.recv_object_list(objects, left)
        assert objects == [("from", left)]


@pytest.mark.pes(2)
def test_async_calls_return_immediately_and_progress_in_background(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        first, second, token = torch.tensor([1 + rank]), torch.tensor([10]), torch.zeros(1)
        if rank == 0:
            work = dist.all_reduce(first, async_op=True)
            future = work.get_future().then(lambda done: done.value()[0] * 2)
            with pytest.raises(shmem.WaitTimeoutError):
                work.wait(timedelta(milliseconds=20))
            assert not work.is_completed() and not future.done()
            dist.send(token, 1)
            assert future.wait().item() == 6 and work.is_completed()
            dist.all_reduce(second, async_op=True)
            dist.recv(token, 1)
        else:
            dist.recv(token, 0)
            dist.all_reduce(first)
            dist.all_reduce(second)
            dist.send(token, 0)
        dist.barrier()
        assert (first.item(), second.item()) == (3, 20)

        groups = [dist.new_group(), dist.new_group()]
        order = [(groups[0], first), (groups[1], second)][:: 1 - 2 * rank]
        for work in [dist.all_reduce(t, group=group, async_op=True) for group, t in order]:
            work.wait()
        assert (first.item(), second.item()) == (6, 40)


@pytest.mark.pes(2)
def test_heap_tensors_and_parameters_survive_second_init(tmp_path):
    for _ in range(2):
        with open_process_group(tmp_path) as (rank, _):
            assert dist.get_backend() == "shmem" and shmem.my_pe() == rank
            tensor = shmem.torch.zeros((3, 10_000), torch.bfloat16)
            tensor += rank + 1
            dist.all_reduce(tensor)
            assert tensor.shape == (3, 10_000) and (tensor == 3).all()
            shmem.torch.free(tensor)
            shmem.torch.free(shmem.torch.empty(0))

            parameter = torch.nn.Parameter(torch.full((2,), float(rank)))
            dist.broadcast(parameter, 1)
            assert parameter.tolist() == [1, 1] and parameter.untyped_storage().resizable()

    shmem.init(rank, 2, get_store_address(tmp_path, rank))
    with open_process_group(tmp_path):
        dist.barrier()
    shmem.barrier_all()  # the program's own job outlives the groups


def get_store_address(directory, rank):
    store = dist.FileStore(str(directory / "address"))
    if rank == 0:
        store.set("address", shmem.get_unique_id())
    return store.get("address").decode()


@pytest.mark.pes(3)
def test_subgroup_of_gloo_world_works(tmp_path):
    with open_process_group(tmp_path, backend="gloo") as (rank, _):
        pair, tensor = dist.new_group([1, 2], backend="shmem"), torch.tensor(10**rank)
        if rank:
            dist.all_reduce(tensor, group=pair)
        dist.barrier()
        assert tensor.item() == (110 if rank else 1)


@pytest.mark.pes(2)
def test_invalid_calls_leave_group_usable(tmp_path):
    with open_process_group(tmp_path):
        ones = torch.ones(4)
        for text, call, *arguments in [
            ("only SUM", dist.all_reduce, ones.to_sparse(), ReduceOp.MAX),
            ("floating-point", dist.all_reduce, ones.int(), ReduceOp.PREMUL_SUM(2.0)),
            ("lazy view", dist.all_reduce, ones.cfloat().conj().imag),
            ("lazy view", dist.all_gather, [ones, ones.cfloat().conj().imag], ones),
            ("lazy view", dist.recv, ones.cfloat().conj().imag),
            ("not defined for dtype float32", dist.all_reduce, ones, ReduceOp.BAND),
            ("float8_e5m2", dist.all_reduce, ones.to(torch.float8_e5m2)),
            ("must have 8", dist.all_gather_single, torch.ones(9), ones),
            ("each of 2 ranks", dist.all_gather, [ones], ones),
            ("do not split", dist.all_to_all_single, torch.ones(3), torch.ones(3)),
        ]:
            with pytest.raises((TypeError, ValueError), match=text):
                call(*arguments)
        dist.all_reduce(ones)
        assert ones.tolist() == [2] * 4


@pytest.mark.pes(2)
@pytest.mark.parametrize("fault", ["count", "call", "list size", "refusal", "future"])
def test_mismatched_calls_raise(tmp_path, fault):
    with open_process_group(tmp_path) as (rank, _):
        tensor = torch.ones(2 + rank)
        kind = RuntimeError if fault == "future" else shmem.MismatchError
        with pytest.raises(kind, match=r"PE 1 called|sent 2 elements"):
            if fault == "count":
                dist.all_reduce(tensor)
            elif fault == "future":
                dist.all_reduce(tensor, async_op=True).get_future().wait()
            elif fault == "list size":
                dist.scatter(tensor, None if rank else [torch.ones(2)] * 2)
            elif fault == "call" and rank:
                dist.broadcast(tensor[:2], 0)
            elif fault == "call":
                dist.all_gather([torch.ones(2), torch.ones(2)], tensor)
            elif rank:
                with pytest.raises(ValueError):
                    dist.all_reduce(tensor.to_sparse(), ReduceOp.MAX)
            dist.barrier()


@pytest.mark.pes(2)
@pytest.mark.parametrize("call", ["all_reduce", "recv", "barrier"])
def test_each_group_has_its_own_timeout(tmp_path, call):
    with open_process_group(tmp_path) as (rank, _):
        short_timeout_group = dist.new_group(timeout=timedelta(seconds=0.1))
        time.sleep(0.3 * rank)
        dist.barrier()
        if rank:
            with pytest.raises(shmem.PeerError, match="WaitTimeoutError"):
                while True:
                    dist.irecv(torch.ones(1), 0).is_completed()
                    time.sleep(0.05)
        else:
            with pytest.raises(shmem.WaitTimeoutError, match=r"0\.1 s"):
                if call == "barrier":
                    dist.barrier(timeout=timedelta(seconds=0.1))
                getattr(dist, call)(torch.ones(1), group=short_timeout_group)


@pytest.mark.pes(2)
def test_collective_with_exited_rank_raises(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        if rank == 0:
            with pytest.raises(shmem.PeerError, match="PE 1"):
                dist.all_reduce(torch.ones(1), async_op=True).wait()
