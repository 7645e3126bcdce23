"""PyTorch's own parallel tools give the same results on the backend as on Gloo."""

import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from jobs import normal, run_job
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7)).double()


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def train(model, seed, optimizer=None):
    """The last gradients, and the parameters."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(normal((5, 7), 10 * seed + step)).square().mean().backward()
        optimizer.step()
    trained = [p for p in model.parameters() if p.grad is not None]
    return whole([p.grad for p in trained] + [p.detach() for p in trained])


def data_parallel(group):
    model = mlp(seed=group.rank())
    model[0].unused = nn.Parameter(torch.ones(3).double())
    wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    return train(wrapped, group.rank())


def sparse_gradients(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True), process_group=group)
    (model(torch.tensor([group.rank(), 8])) * normal((2, 3), group.rank())).sum().backward()
    return [model.module.weight.grad.to_dense()]


def compressed_gradients(group):
    """This hook makes calls from the callbacks of futures."""
    model = DistributedDataParallel(mlp(), process_group=group)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, group.rank())


def zero_redundancy(group):
    model = DistributedDataParallel(mlp(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.1)
    results = train(model, group.rank(), optimizer)
    optimizer.consolidate_state_dict()
    return results


def sharded(group, seed=0):
    model, mesh = mlp(seed), DeviceMesh.from_group(group, "cpu")
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def fully_sharded(group):
    return train(sharded(group), group.rank())


def tensor_parallel(group):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(mlp(), DeviceMesh.from_group(group, "cpu"), plan), 0)


def pipelining(group):
    model = mlp(seed=group.rank())
    stage = PipelineStage(model, group.rank(), group.size(), torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    if stage.is_first:
        schedule.step(normal((8, 7), 1))
    else:
        schedule.step(target=normal((8, 7), 2) if stage.is_last else None)
    return [p.grad for p in model.parameters()]


class Clients(unittest.TestCase):
    def compare(self, *clients):
        def body(_):
            gloo = dist.new_group(backend="gloo")
            for client in clients:
                ours, theirs = client(dist.group.WORLD), client(gloo)
                assert len(ours) > 0
                torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)

        run_job(3, body)

    def test_distributed_data_parallel(self):
        self.compare(data_parallel, sparse_gradients, compressed_gradients, zero_redundancy)

    def test_fsdp2_and_tensor_parallelism(self):
        self.compare(fully_sharded, tensor_parallel)

    def test_pipelining(self):
        self.compare(pipelining)

    def test_distributed_checkpoints(self):
        def save_and_load(group):
            saved, results = sharded(group).state_dict(), []
            first, second = (Path(folder, f"{group.group_name}-{i}") for i in (0, 1))
            checkpoint.save(saved, checkpoint_id=first, process_group=group)
            checkpoint.async_save(saved, checkpoint_id=second, process_group=group).result()
            for path in (first, second):
                loaded = sharded(group, seed=1).state_dict()
                checkpoint.load(loaded, checkpoint_id=path, process_group=group)
                results += whole(loaded.values())
            torch.testing.assert_close(results, list(mlp().state_dict().values()) * 2)
            return results

        with tempfile.TemporaryDirectory() as folder:
            self.compare(save_and_load)


if __name__ == "__main__":
    unittest.main()
