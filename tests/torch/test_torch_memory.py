"""The torch backend with tensors that share, replace or have just allocated their storage."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch_groups import open_process_group  # noqa: E402

import shmem  # noqa: E402
import shmem.torch  # noqa: E402

UNMAPPED_WHEN_FREED = 9 << 20  # elements


@pytest.mark.pes(2)
def test_all_gather_into_list_containing_input_is_correct(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        for index in range(2):
            outputs = [torch.zeros(2), torch.zeros(2)]
            dist.all_gather(outputs, outputs[index].fill_(rank + 1))
            assert [output.tolist() for output in outputs] == [[1, 1], [2, 2]]


@pytest.mark.pes(2)
def test_zeros_preserves_put_of_faster_rank(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        for _ in range(8):
            tensor = shmem.torch.zeros(1 << 21)
            shmem.p(tensor.numpy()[-1:], 1.0, 1 - rank)
            dist.barrier()
            assert tensor[-2:].tolist() == [0, 1]
            shmem.torch.free(tensor)


@pytest.mark.pes(2)
@pytest.mark.parametrize("call", ["broadcast", "isend"])
def test_pending_call_retains_storage_that_tensor_replaces(tmp_path, call):
    with open_process_group(tmp_path) as (rank, _):
        tensor = torch.full((UNMAPPED_WHEN_FREED,), 7.0 if rank == 0 else 0.0)
        if rank == 0:
            is_send = call == "isend"
            work = dist.isend(tensor, 1) if is_send else dist.broadcast(tensor, 0, async_op=True)
            tensor.data = torch.empty(0)
            dist.send(torch.ones(1), 1, tag=1)
            work.wait()
        else:
            dist.recv(torch.ones(1), 0, tag=1)
            (dist.recv if call == "isend" else dist.broadcast)(tensor, 0)
            assert (tensor == 7).all()
