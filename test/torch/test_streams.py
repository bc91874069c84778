"""A call on a GPU follows the stream that it was made on, and nothing else."""

import contextlib
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import CUDA, DOUBLES, GPUS, TIMEOUT, double, on_ranks, place, same, values

LENGTH = 300_000


@contextlib.contextmanager
def late_stream(device, stream=None):
    """What is queued within runs on another stream, and not before the end."""
    if device.type == "cuda":
        stream = stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2_000_000_000)  # About a second.
            yield
    else:
        double().hold_stream()
        yield
        double().release_stream()


def barrier(group=None):
    """dist.barrier asks for hooks that the double's device lacks."""
    (group or dist.group.WORLD).barrier().wait()


def settle(device):
    torch.cuda.synchronize() if device.type == "cuda" else double().wait_for_streams()


@pytest.mark.parametrize("device", GPUS)
@on_ranks(3)
def test_a_call_waits_for_its_stream(rank, size, device):
    other = dist.new_group()
    total = sum(values(r, LENGTH) for r in range(size))
    source, first = place(values(rank, LENGTH), device), place(torch.zeros(LENGTH), device)
    host = values(rank, 9)
    dist.all_reduce(first.copy_(first))  # Loading a kernel would wait for the late stream.
    other.barrier().wait()

    with late_stream(device) if rank == 1 else contextlib.nullcontext():
        works = [dist.all_reduce(first.copy_(source), async_op=True)]
        works += [dist.broadcast(host, 2, async_op=True)]
        other.barrier().wait()
        time.sleep(0.05)
        assert not works[0].is_completed()
        other.barrier().wait()
    for work in works:
        work.wait()
    same([first, host], [total, values(2, 9)])


@pytest.mark.parametrize("device", GPUS)
@on_ranks(1)
def test_a_barrier_on_a_device_waits_for_its_stream(rank, size, device):
    options = dist.BarrierOptions()
    options.device_ids = [device.index]
    with late_stream(device):
        work = dist.group.WORLD.barrier(options)
        time.sleep(0.05)
        assert not work.is_completed()
    work.wait()


@pytest.mark.parametrize("device", GPUS)
@on_ranks(2)
def test_tensors_that_the_caller_lets_go_stay_until_the_end(rank, size, device):
    time.sleep(0.2 * rank)
    output = place(torch.zeros(2 * LENGTH), device)
    work = dist.all_to_all_single(output, place(values(rank, 2 * LENGTH), device), async_op=True)
    litter = [place(torch.full([2 * LENGTH], -1.0), device) for _ in range(3)]
    work.wait()
    same(output, torch.cat([values(r, 2 * LENGTH).chunk(2)[rank] for r in range(size)]))
    same(litter, [torch.full([2 * LENGTH], -1.0)] * 3)


@pytest.mark.parametrize("device", CUDA)
@on_ranks(2)
def test_memory_that_grows_and_is_given_back(rank, size, device):
    for mebibytes in 1, 50, 3, 130:
        tensor = torch.full([mebibytes << 18], rank + 1.0, device=device)
        work = dist.all_reduce(tensor, async_op=True)
        torch.cuda.empty_cache()
        work.wait()
        assert tensor.eq(3).all()
        del tensor, work
        torch.cuda.empty_cache()


@pytest.mark.parametrize("device", GPUS)
@on_ranks(2)
def test_waiting_holds_the_stream_and_not_the_host(rank, size, device):
    source = place(values(rank, LENGTH), device)
    tensor, *copies = (place(torch.zeros(LENGTH), device) for _ in range(3))
    dist.all_reduce(tensor.copy_(source))  # Peers now have it mapped.
    barrier()

    with late_stream(device):
        dist.all_reduce(tensor.copy_(source))
        (work := dist.all_reduce(tensor, async_op=True)).wait()
        copies[0].copy_(tensor)
        future = dist.all_reduce(tensor, async_op=True).get_future()
        future.then(lambda done: copies[1].copy_(done.value()[0])).wait()
        assert not work.is_completed()
        with pytest.raises(dist.DistBackendError, match="timed out after 20 ms"):
            work.wait(timedelta(milliseconds=20))
    barrier()
    settle(device)
    assert work.is_completed()
    total = sum(values(r, LENGTH) for r in range(size))
    same(copies, [2 * total, 4 * total])


def set_up(device):
    """The host runs a group's first call, during which its ranks set their GPUs up."""
    dist.all_reduce(place(torch.zeros(1), device))
    barrier()


@pytest.mark.parametrize("device", [*DOUBLES, *CUDA[:2]])
@on_ranks(2)
def test_a_small_call_waits_for_no_peer(rank, size, store, device):
    dist.init_process_group("tutti", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    tensor = place(values(rank, 99), device)
    set_up(device)
    store.wait(["made"] * rank)
    with late_stream(device):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor)
    store.set("made", "")
    settle(device)
    same(tensor, 2 * (values(0, 99) + values(1, 99)))


@pytest.mark.parametrize("device", GPUS)
@on_ranks(3)
def test_a_rank_may_have_its_tensor_on_the_cpu(rank, size, device):
    set_up(device)
    for length in 9, LENGTH:
        for host in range(size):
            tensor = place(values(rank, length), "cpu" if rank == host else device)
            dist.all_reduce(tensor)
            same(tensor, sum(values(r, length) for r in range(size)))


@pytest.mark.parametrize("device", GPUS)
@on_ranks(2, quiet=False)
def test_a_failure_after_the_wait_ends_the_group(rank, size, device):
    group = dist.new_group()
    dist.all_reduce(tensor := place(torch.ones(LENGTH), device), group=group)
    barrier(group)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(milliseconds=300)
    barrier()

    with late_stream(device) if rank == 1 else contextlib.nullcontext():
        group.allreduce([tensor], options).wait()
        time.sleep(0.6)
        barrier()
    settle(device)
    for call in [barrier, barrier] if rank else [dist.destroy_process_group]:
        with pytest.raises(dist.DistBackendError, match="after its wait had returned: .*rank"):
            call(group)
    dist.destroy_process_group(group)
    same(tensor, torch.full([LENGTH], 2.0))


@pytest.mark.parametrize("device", CUDA)
@on_ranks(2)
def test_the_allocator_gets_a_tensor_back_at_the_wait(rank, size, device):
    used = []
    for late in False, True:
        with late_stream(device, torch.cuda.current_stream()) if late else contextlib.nullcontext():
            dist.all_reduce(torch.ones(LENGTH, device=device))
            used.append(torch.cuda.memory_allocated())
    assert used == [0, 0] and not torch.cuda.current_stream().query()


@pytest.mark.parametrize("device", CUDA[:1])
@pytest.mark.parametrize("faulty", [0, 1])
@on_ranks(2, quiet=False)
def test_a_kernels_fault_reaches_every_rank(rank, size, store, device, faulty):
    dist.init_process_group("tutti", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    tensor = torch.ones(LENGTH, device=device)
    for fails in False, True:
        torch.cuda._sleep(400_000_000)
        torch._assert_async(tensor[0] != (2 if fails and rank == faulty else 0))
        dist.all_reduce(tensor)
    began = time.monotonic()
    with pytest.raises(dist.DistBackendError, match="CUDA_ERROR_ASSERT|rank " + str(faulty)):
        barrier()
    assert time.monotonic() < began + 20
    store.add("done", 1)
    while store.add("done", 0) < size:
        time.sleep(0.01)
    os._exit(0)  # PyTorch cannot free anything after such a fault.
