"""What torch builds on its dispatcher and on `Backend`, compared with Gloo or one process."""

import copy
import pickle
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed import ReduceOp  # noqa: E402
from torch_groups import make_tensor, open_process_group  # noqa: E402

import shmem  # noqa: E402


def assert_equal_to_gloo(compute):
    actual, expected = compute(dist.group.WORLD), compute(dist.new_group(backend="gloo"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.pes(3)
def test_short_forms_and_tensor_lists_equal_gloo(tmp_path):
    def compute(group):
        tensors = [make_tensor(seed, (5,)) for seed in range(10)]
        gathered = [[torch.zeros(5) for _ in range(6)] for _ in range(2)]
        options = dist.BroadcastOptions()
        options.rootRank, options.rootTensor = 2, 1
        backend = group._get_backend(torch.device("cpu"))
        group.reduce(tensors[0], 0).wait()
        group.allreduce(tensors[1], ReduceOp.MAX).wait()
        group.allreduce(tensors[2:4]).wait()
        group.broadcast(tensors[4:6], options).wait()
        group.allgather(gathered, tensors[6:8]).wait()
        backend.allreduce(tensors[8]).wait()
        backend.broadcast(tensors[9], root=1).wait()
        backend.barrier().wait()
        return tensors[group.rank() != 0 :], gathered  # Gloo's reduce overwrites other inputs

    with open_process_group(tmp_path):
        assert_equal_to_gloo(compute)


@pytest.mark.pes(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_sparse_all_reduce_equals_dense_sum(tmp_path, dtype):
    with open_process_group(tmp_path) as (rank, _):
        for shape, sparse_dim in [((7,), 1), ((6, 4), 1), ((6, 4), 2), ((40, 3000), 1)]:
            for async_op in (False, True):
                dense = make_tensor(1, shape, dtype) * (rank != 1)  # one rank has no entries
                sparse = dense.to_sparse(sparse_dim)
                dist.all_reduce(sparse, async_op=async_op)
                dist.all_reduce(dense)
                assert sparse.is_coalesced() and torch.equal(sparse.to_dense(), dense)
        with pytest.raises(shmem.MismatchError, match=r"rank 1 has shape=\(3,\)"):
            dist.all_reduce(torch.ones(2 + rank).to_sparse())


@pytest.mark.pes(2)
def test_ddp_with_sparse_embedding_equals_gloo(tmp_path):
    def compute(group):
        torch.manual_seed(0)
        model = nn.EmbeddingBag(8, 4, sparse=True)
        ddp = nn.parallel.DistributedDataParallel(model, process_group=group)
        ddp(torch.tensor([[1, 2 + group.rank()]])).sum().backward()
        return model.weight.grad.to_dense()

    with open_process_group(tmp_path):
        assert_equal_to_gloo(compute)


@pytest.mark.pes(2)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_premul_sum_scales_inputs_without_changing_them(tmp_path, dtype):
    with open_process_group(tmp_path) as (rank, _):
        for factor in (0.25, torch.tensor([0.25], dtype=dtype)):
            op, source = ReduceOp.PREMUL_SUM(factor), make_tensor(1, (6,), dtype)
            expected, allreduced, rooted = (source.clone() for _ in range(3))
            single, listed = torch.zeros(2, 3, dtype=dtype)
            dist.all_reduce(expected)
            expected *= 0.25
            dist.all_reduce(allreduced, op, async_op=True).wait()
            dist.reduce(rooted, 1, op)
            dist.reduce_scatter_single(single, source, op)
            dist.reduce_scatter(listed, list(source.chunk(2)), op)
            assert torch.equal(allreduced, expected) and torch.equal(
                source, make_tensor(1, (6,), dtype)
            )
            assert torch.equal(rooted, expected if rank else source)
            assert torch.equal(single, expected.chunk(2)[rank]) and torch.equal(listed, single)


@pytest.mark.pes(2)
def test_fsdp2_applies_gradient_divide_factor(tmp_path):
    from torch.distributed.fsdp import fully_shard

    with open_process_group(tmp_path) as (rank, size):
        model = fully_shard(nn.Linear(3, 4), mesh=dist.init_device_mesh("cpu", (size,)))
        model.set_gradient_divide_factor(4.0)
        model(torch.full((1, 3), rank + 1.0)).sum().backward()
        assert model.weight.grad.full_tensor().tolist() == [[0.75] * 3] * 4


@pytest.mark.pes(2)
def test_recv_into_another_dtype_gets_the_bytes(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        source = torch.arange(6.0)
        for target in torch.zeros(6, dtype=torch.int32), torch.zeros(6, dtype=torch.int32)[::2]:
            work = dist.isend(source[: len(target)], 1 - rank)
            dist.recv(target, 1 - rank)
            work.wait()
            assert torch.equal(target, source[: len(target)].view(torch.int32))


@pytest.mark.pes(2)
def test_lazy_view_as_input_is_resolved(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        for group in (None, dist.new_group(backend="gloo")):
            output = torch.zeros(2)
            dist.all_gather_single(output, torch.tensor([(rank + 1) * 1j]).conj().imag, group)
            assert output.tolist() == [-1, -2]


@pytest.mark.pes(3)
@pytest.mark.parametrize("device_id", [None, torch.device("cpu", 0)], ids=str)
def test_split_group_and_new_group_make_teams(tmp_path, device_id):
    with open_process_group(tmp_path, device_id=device_id) as (rank, _):
        assert not hasattr(dist.new_group(backend="gloo"), "team")
        split, pair = dist.split_group(split_ranks=[[2, 0]]), dist.new_group([1, 2])
        tensor = torch.tensor([10**rank])
        if rank != 1:
            assert split.team.my_pe() == dist.get_rank(split) == (rank == 0)
            dist.all_reduce(tensor, group=split)
            single = dist.split_group(split, [[0], [1]])
            assert single.team.translate_pe() == rank
        if rank != 0:
            dist.all_reduce(tensor, group=pair)
        dist.monitored_barrier()
        assert tensor.item() == [101, 111, 111][rank]
        assert dist.group.WORLD.team.n_pes() == 3


@pytest.mark.pes(2)
def test_pipeline_gradients_equal_one_process(tmp_path):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(0)
    layers, batch, target = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(8, 4), torch.ones(8, 4)
    reference = nn.Sequential(*copy.deepcopy(layers))
    nn.functional.mse_loss(reference(batch), target).backward()
    with open_process_group(tmp_path) as (rank, size):
        stage = PipelineStage(layers[rank], rank, size, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
        schedule.step(target=target) if rank else schedule.step(batch)
        torch.testing.assert_close(layers[rank].weight.grad, reference[rank].weight.grad)


@pytest.mark.pes(2)
@pytest.mark.slow
def test_compiled_ddp_and_collectives_equal_eager(tmp_path):
    def normalize(tensor):
        total = tensor * 2
        dist.all_reduce(total)
        return total + 1

    with open_process_group(tmp_path) as (rank, _):
        for compiler in ("aot_eager", "inductor"):
            compiled = torch.compile(normalize, backend=compiler, fullgraph=True)
            assert compiled(torch.full((4,), rank + 1.0)).tolist() == [7] * 4
        model = nn.Linear(2, 1)
        ddp = torch.compile(nn.parallel.DistributedDataParallel(model))
        ddp(torch.full((1, 2), rank + 1.0)).sum().backward()
        assert model.weight.grad.tolist() == [[1.5, 1.5]]


@pytest.mark.pes(2)
def test_debugging_tools_see_collectives(tmp_path):
    from torch._C._distributed_c10d import _dump_fr_trace
    from torch.distributed.tensor.debug import CommDebugMode

    with open_process_group(tmp_path):
        tensor = torch.ones(4)
        with torch.profiler.profile() as profile:
            dist.all_reduce(tensor)
        assert {"c10d::allreduce_", "shmem:all_reduce"} <= {each.name for each in profile.events()}
        with CommDebugMode() as mode:
            dist.all_reduce(tensor)
        assert mode.get_total_counts() == 1
        dist.broadcast(tensor, 0, async_op=True).wait()
        entries = pickle.loads(_dump_fr_trace(backend="shmem"))["entries"][-2:]
        assert [(entry["profiling_name"], entry["state"]) for entry in entries] == [
            ("shmem:all_reduce", "completed"),
            ("shmem:broadcast", "completed"),
        ]


@pytest.mark.pes(2, env={"TORCH_DIST_NAN_CHECK": "1"})
def test_nan_check_rejects_nan(tmp_path):
    with open_process_group(tmp_path), pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([float("nan")]))


@pytest.mark.pes(3)
@pytest.mark.parametrize("wait_all_ranks", [False, True])
def test_monitored_barrier_names_late_ranks(tmp_path, wait_all_ranks):
    with open_process_group(tmp_path) as (rank, _):
        dist.monitored_barrier(timeout=timedelta(seconds=60))
        late = "Ranks 2" if wait_all_ranks else "Rank 2"
        with pytest.raises(shmem.ShmemError, match=f"{late} failed to pass monitoredBarrier"):
            if rank == 2:
                dist.recv(torch.ones(1), 0)
            dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=wait_all_ranks)
