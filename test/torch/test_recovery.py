"""Groups go on after a death, and take new processes in."""

import os
import runpy
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti_torch
from ranks import CUDA, LONG, ROOT, TIMEOUT, on_ranks, same


def check_sum(size, group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    same(tensor, torch.tensor([float(size)]))


def die_after_a_barrier(dies):
    dist.barrier()
    if dies:
        os._exit(0)


@on_ranks(4, quiet=False)
def test_recover_replaces_the_world_and_new_groups_need_no_store(rank, size):
    dist.new_group([0, 1, 2])
    die_after_a_barrier(rank == 1)
    if rank:  # Rank 0 has seen no call fail.
        with pytest.raises(dist.DistBackendError):
            check_sum(4)
    recovery = (tutti_torch.recover if rank else tutti_torch.grow)(step=10 - rank)
    assert recovery == (dist.group.WORLD, [1], 0, 7)
    assert (dist.get_rank(), dist.get_world_size()) == (max(rank - 1, 0), 3)
    check_sum(3)
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        check_sum(2, pair)
    assert tutti_torch.grow() == (recovery.group, [], 0, None)


@on_ranks(4, quiet=False)
def test_shrink_group_leaves_out_the_living_and_the_dead(rank, size):
    die_after_a_barrier(rank == 0)
    if rank == 3:
        time.sleep(0.5)
        return
    with pytest.raises(dist.DistBackendError, match="ranks 0, 3 are lost"):
        dist.shrink_group([3])
    group = dist.shrink_group([0, 3], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    assert (group.rank(), group.size()) == (rank - 1, 2)
    check_sum(2)


@on_ranks(3, quiet=False)
def test_a_rank_that_was_dropped_joins_a_group_from_a_store_again(rank, size, store):
    group = tutti_torch.group_from_store(store, rank, size, TIMEOUT)
    check_sum(3, group)
    assert not dist.is_initialized()
    if rank == 0:
        ticket = store.get("ticket")
        with pytest.raises(tutti_torch.DroppedError, match="dropped"):
            tutti_torch.recover(group)
        with pytest.raises(dist.DistBackendError, match="no ticket"):
            tutti_torch.join(ticket[:-1])
        recovery = tutti_torch.join(ticket, timeout=timedelta(seconds=30))
    else:
        group = tutti_torch.recover(group, exclude=[0]).group
        if rank == 1:
            store.set("ticket", tutti_torch.ticket(group))
        recovery = tutti_torch.grow(group, step=rank, wait_for=int(rank == 1))
    assert (recovery.group.rank(), recovery.joined, recovery.step) == ((rank + 2) % 3, 1, 1)
    check_sum(3, recovery.group)


if hasattr(dist, "_reconfigure"):  # scripts/test-torch --long has a PyTorch with it.

    @on_ranks(3, quiet=False)
    def test_c10d_reconfigures_by_handles(rank, size, store):
        dist.init_process_group(
            "tutti", store=dist.HashStore(), rank=rank, world_size=size, enable_reconfigure=True
        )
        with pytest.raises(dist.DistBackendError, match="before it is reconfigured"):
            check_sum(3)
        store.set(str(rank), dist._get_reconfigure_handle())
        handles = [store.get(str(member)).decode() for member in range(size)]
        with pytest.raises(ValueError, match="damaged"):
            dist._reconfigure(1, [handles[rank], handles[rank - 1][:-1]])
        dist._reconfigure(2, set(handles)).wait()
        check_sum(3)
        die_after_a_barrier(rank == 0)
        with pytest.raises(dist.DistBackendError, match="died"):
            dist._reconfigure(3, handles)
        dist._reconfigure(4, [handles[2], handles[1]]).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (2 - rank, 2)
        check_sum(2)


@pytest.mark.parametrize("victim", range(4) if LONG else [0])
@pytest.mark.parametrize("kind", ["cpu", CUDA[0]])
def test_the_example_survives(kind, victim, capfd):
    @on_ranks(1, quiet=False)
    def demonstrate(rank, size, store):
        sys.argv = ["survive.py", f"--device={kind}", f"--victim={victim}"]
        runpy.run_path(str(ROOT / "examples/pytorch/survive.py"), run_name="__main__")

    demonstrate(capfd=capfd)
