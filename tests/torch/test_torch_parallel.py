"""PyTorch's parallel training methods, each compared with one process."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch_groups import open_process_group  # noqa: E402


def make_network_and_batches():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    return network, torch.randn(3, 8, 6)


def train(network, batches):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        network(batch).square().mean().backward()
        optimizer.step()


def assert_trained_like_one_process(network):
    reference, batches = make_network_and_batches()
    train(reference, batches)
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in network.parameters()]
    torch.testing.assert_close(weights, list(reference.parameters()))


@pytest.mark.pes(2)
@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_ddp_equals_one_process(tmp_path, find_unused_parameters):
    with open_process_group(tmp_path) as (rank, size):
        network, batches = make_network_and_batches()
        network[0].weight.data += rank  # DDP starts from rank 0's weights
        ddp = nn.parallel.DistributedDataParallel(
            network, find_unused_parameters=find_unused_parameters
        )
        train(ddp, batches[:, rank::size])
        assert_trained_like_one_process(network)


@pytest.mark.pes(2)
def test_ddp_with_uneven_inputs_and_hook_equals_gloo(tmp_path):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    with open_process_group(tmp_path) as (rank, size):
        network, batches = make_network_and_batches()
        networks = {None: network, dist.new_group(backend="gloo"): copy.deepcopy(network)}
        for group, each in networks.items():
            ddp = nn.parallel.DistributedDataParallel(each, process_group=group)
            ddp.register_comm_hook(group, fp16_compress_hook)
            with ddp.join():
                train(ddp, batches[: 1 + 2 * rank, rank::size])
        torch.testing.assert_close(*(each.state_dict() for each in networks.values()))


@pytest.mark.pes(2)
def test_fsdp2_equals_one_process(tmp_path):
    from torch.distributed.fsdp import fully_shard

    with open_process_group(tmp_path) as (rank, size):
        mesh = dist.init_device_mesh("cpu", (size,))
        network, batches = make_network_and_batches()
        for module in (network[0], network[2], network):
            fully_shard(module, mesh=mesh)
        train(network, batches[:, rank::size])
        assert_trained_like_one_process(network)


@pytest.mark.pes(2)
def test_tensor_parallelism_on_mesh_equals_one_process(tmp_path):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel

    with open_process_group(tmp_path) as (_, size):
        mesh = dist.init_device_mesh("cpu", (1, size), mesh_dim_names=("data", "model"))["model"]
        assert dist.get_backend(mesh.get_group()) == "shmem"
        network, batches = make_network_and_batches()
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        train(parallel.parallelize_module(network, mesh, plan), batches)
        assert_trained_like_one_process(network)

        whole = batches[0, :7]
        rows = distribute_tensor(whole, mesh, [Shard(0)])
        partial = type(rows).from_local(whole / size, mesh, [Partial()])
        for placement in (Shard(1), Replicate()):
            for tensor in (rows, partial):
                torch.testing.assert_close(
                    tensor.redistribute(mesh, [placement]).full_tensor(), whole
                )
