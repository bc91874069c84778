"""CPU tensors from memory that peers read in place."""

from pathlib import Path

import torch
import torch.distributed as dist
import tutti_torch
from ranks import on_ranks


def views():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum(" r--s " in line and "tutti-mappable" in line for line in lines)


@on_ranks(2)
def test_tensors_are_read_in_place_only_when_asked(rank, size):
    for on in (False, True):
        tutti_torch.use_mappable_memory(on)
        for count in (0, 3, 100_000, 100_000):
            dist.all_reduce(tensor := torch.full([count], rank + 1.0))
            assert torch.equal(tensor, torch.full([count], 3.0))
        assert views() == on


@on_ranks(2)
def test_training_gives_the_same_weights(rank, size):
    weights = []
    for on in (False, True):
        tutti_torch.use_mappable_memory(on)
        torch.manual_seed(rank)
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8 * 30 * 30, 10)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 3, 32, 32)).square().mean().backward()
            optimizer.step()
        weights.append(layers[2].weight)
    assert views()
    torch.testing.assert_close(*weights)
