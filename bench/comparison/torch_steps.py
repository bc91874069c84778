"""Steps of whole models on a GPU, for torch_timer.py. Each returns the step, and its check."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

Step = tuple[Callable[[], object], Callable[[], bool]]


def token(device: torch.device) -> Step:
    """One token through 32 tensor-parallel MLP blocks that are 4,096 wide, from a CUDA graph."""
    width, ranks = 4096, dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    weights = torch.randn(32, 2, width // ranks, width, device=device, dtype=torch.bfloat16)
    weights /= width**0.5
    start = torch.ones(1, width, device=device, dtype=torch.bfloat16)

    def forward() -> torch.Tensor:
        state = start
        for up, down in weights:
            dist.all_reduce(part := (state @ up.T).tanh() @ down)
            state = state + part
        return state

    due, graph = forward(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = forward()
    return graph.replay, lambda: result.equal(forward()) and result.equal(due)


def fsdp(device: torch.device) -> Step:
    """An FSDP2 step of 8 transformer layers: 1,024 wide, 8,192 tokens a rank, in bfloat16."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(
            1024, 16, 4096, 0, batch_first=True, norm_first=True, device=device
        )
        for _ in range(8)
    ]
    model = nn.Sequential(*layers)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device.type)
    for part in [*layers, model]:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.randn(8, 1024, 1024, device=device, dtype=torch.bfloat16)
    losses: list[torch.Tensor] = []

    def step() -> None:
        optimizer.zero_grad()
        (loss := model(tokens).float().square().mean()).backward()
        optimizer.step()
        losses.append(loss.detach())

    step()
    return step, lambda: bool(losses[-1] < losses[0])
