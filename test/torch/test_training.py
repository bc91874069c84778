"""DDP, FSDP2 and DTensor give what they give on Gloo, or without any backend."""

import itertools
import runpy

import pytest
import torch
import torch._dynamo  # The optimizers import it, which takes seconds in each rank.
import torch.distributed as dist
from ranks import CUDA, LONG, ROOT, TIMEOUT, on_ranks, same, values
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = pytest.mark.parametrize("device", ["cpu", *CUDA])

train = runpy.run_path(str(ROOT / "examples/pytorch/train.py"))["train"]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("model", ["resnet18", "distilgpt2"] if LONG else ["resnet18"])
@on_ranks(2, quiet=False)
def test_losses_match_gloos(rank, size, store, device, model, parallel):
    torch.backends.cudnn.deterministic = True
    losses, steps = {}, 10 if LONG or device.type == "cuda" else 3
    for backend in "tutti", "gloo":
        prefixed = dist.PrefixStore(backend, store)
        dist.init_process_group(
            backend, store=prefixed, rank=rank, world_size=size, timeout=TIMEOUT
        )
        losses[backend] = [*itertools.islice(train(model, parallel, device), steps)]
        dist.barrier()
        dist.destroy_process_group()
    assert losses["tutti"] == pytest.approx(losses["gloo"], rel=1e-5)
    assert min(losses["tutti"]) < 0.95 * losses["tutti"][0]


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 5)).to(device)


def mean_gradients(model, inputs):
    (sum(model(each).square().mean() for each in inputs) / len(inputs)).backward()
    return [parameter.grad for parameter in model.parameters()]


@on_ranks(3, quiet=False)
def test_ddp_with_hooks_sparse_gradients_and_uneven_inputs(rank, size, device):
    inputs = [values(r, 4, 6).to(device) for r in range(size)]
    model = nn.parallel.DistributedDataParallel(network(device), find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    due = mean_gradients(network(device), inputs)
    torch.testing.assert_close(mean_gradients(model, [inputs[rank]]), due, rtol=0, atol=1e-3)

    tables = [nn.Embedding.from_pretrained(values(0, 9, 3), False, sparse=True) for _ in range(2)]
    indices = [torch.tensor([r, 2 * r, 7]).to(device) for r in range(size)]
    model = nn.parallel.DistributedDataParallel(tables[0].to(device))
    [got], [due] = (
        mean_gradients(model, [indices[rank]]),
        mean_gradients(tables[1].to(device), indices),
    )
    torch.testing.assert_close(got.to_dense(), due.to_dense())

    model = nn.parallel.DistributedDataParallel(network(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(1 + rank):
            mean_gradients(model, [inputs[rank]])
            optimizer.step()
    dist.broadcast(first := model.module[0].weight.detach().clone(), 0)
    assert first.equal(model.module[0].weight) and not first.equal(network(device)[0].weight)


@on_ranks(4, quiet=False)
def test_dtensor_and_parallelism_in_two_dimensions(rank, size, device):
    mesh = dist.init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    whole = values(0, 7, 10)
    layouts = [*itertools.product([Shard(0), Shard(1), Replicate()], repeat=2)]
    tensor = distribute_tensor(whole.to(device) * (rank == 0), mesh, layouts[0])
    for layout in [*layouts, *reversed(layouts)]:
        same((tensor := tensor.redistribute(mesh, layout)).full_tensor(), whole)
    parts = DTensor.from_local(whole.to(device) * rank, mesh, [Partial()] * 2)
    for layout in layouts:
        same(parts.redistribute(mesh, layout).full_tensor(), whole * sum(range(size)))

    inputs = [values(r, 4, 6).to(device) for r in range(2)]
    due = mean_gradients(network(device), inputs)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fully_shard(
        parallelize_module(network(device), mesh["tensor"], plan), mesh=mesh["data"]
    )
    got = mean_gradients(model, [inputs[rank // 2]])
    torch.testing.assert_close([gradient.full_tensor() for gradient in got], due)

    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = fully_shard(network(device), mesh=mesh, mp_policy=policy)  # Replicas of shards.
    got = mean_gradients(model, [inputs[rank % 2]])
    torch.testing.assert_close([gradient.full_tensor() for gradient in got], due, rtol=0, atol=0.02)


@on_ranks(3, quiet=False)
def test_a_pipeline_schedule_gives_the_whole_models_gradients(rank, size, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def layers():
        torch.manual_seed(0)
        return [nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(device) for _ in range(size)]

    inputs, labels = (values(seed, 4096, 64).to(device) for seed in range(2))
    whole, ours = layers(), layers()[rank]
    schedule = Schedule1F1B(PipelineStage(ours, rank, size, device), 4, nn.functional.mse_loss)
    optimizer = torch.optim.SGD([*ours.parameters(), *nn.Sequential(*whole).parameters()], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        schedule.step(*[inputs][: rank == 0], target=labels if rank == size - 1 else None)
        nn.functional.mse_loss(nn.Sequential(*whole)(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(ours[0].weight, whole[rank][0].weight)
    assert not ours[0].weight.allclose(layers()[rank][0].weight)
