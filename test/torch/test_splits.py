"""With a bound device, PyTorch makes groups and meshes by splitting."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import CUDA, DOUBLES, TIMEOUT, on_ranks, place, same
from torch.distributed.device_mesh import DeviceMesh

pytestmark = pytest.mark.parametrize("device", [DOUBLES[0], CUDA[0]])


def start(rank, size, store, device):
    dist.init_process_group(
        "tutti", store=store, rank=rank, world_size=size, timeout=TIMEOUT, device_id=device
    )


def check_sum(rank, members, group, device):
    for where in device, torch.device("cpu"):
        dist.all_reduce(tensor := place(torch.tensor([10**rank]), where), group=group)
        same(tensor, torch.tensor([sum(10**member for member in members)]))
    assert dist.get_process_group_ranks(group) == members


@on_ranks(4)
def test_splits_nest_repeat_and_mix_with_new_groups(rank, size, store, device):
    start(rank, size, store, device)
    for _ in range(2):
        half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        check_sum(rank, [rank % 2, rank % 2 + 2], half, device)
        dist.destroy_process_group(half)
    pair = dist.new_group([0, 3])
    if rank in (0, 3):
        check_sum(rank, [0, 3], pair, device)
    three = dist.split_group(split_ranks=[[1, 2, 3]], timeout=timedelta(seconds=33))
    assert (three is None) == (rank == 0)
    if rank:
        assert three._get_backend(device).options._timeout == timedelta(seconds=33)
        inner = dist.split_group(three, [[0], [1, 2]])
        check_sum(rank, [1] if rank == 1 else [2, 3], inner, device)
    assert dist.group.WORLD._get_backend(device).options._timeout == TIMEOUT
    check_sum(rank, [0, 1, 2, 3], None, device)


@on_ranks(4)
def test_a_mesh_of_two_dimensions(rank, size, store, device):
    start(rank, size, store, device)
    mesh = DeviceMesh(device.type, [[0, 1], [2, 3]], mesh_dim_names=("data", "tensor"))
    check_sum(rank, [rank % 2, rank % 2 + 2], mesh.get_group("data"), device)
    check_sum(rank, [rank & 2, rank | 1], mesh.get_group("tensor"), device)
    check_sum(rank, [0, 1, 2, 3], mesh._flatten().get_group(), device)
