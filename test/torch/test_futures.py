"""Futures' callbacks run in the order of the calls, and may start calls themselves."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICES, GPUS, on_ranks, place, same


@pytest.mark.parametrize("device", DEVICES)
@on_ranks(2)
def test_callbacks_run_one_by_one_in_the_order_of_the_calls(rank, size, device):
    log = []

    def note(number):
        log.append(number)
        time.sleep(0.01)
        log.append(number)

    tensors = [place(torch.ones(n), device) for n in [2_000_000, 1, 300_000, 1, 1, 9000]]
    time.sleep(0.3 * rank)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    asked = list(enumerate(works))[:: 1 if rank else -1]
    for future in [work.get_future().then(lambda _, n=n: note(n)) for n, work in asked]:
        future.wait()
    assert log == sorted([*range(6)] * 2)


@on_ranks(2)
def test_a_callback_may_wait_for_its_own_calls(rank, size):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    for late in range(size):
        time.sleep(0.05 * (rank == late))
        future = dist.all_reduce(torch.ones(300_000), async_op=True).get_future()
        same(future.then(again).then(again).wait(), [torch.full([300_000], 8.0)])


@on_ranks(2, quiet=False)
def test_a_callback_that_waits_for_a_later_future_is_overtaken(rank, size):
    time.sleep(0.2 * rank)
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    same(first.then(lambda _: second.wait()).wait(), [torch.full([1], 2.0)])


@on_ranks(2)
def test_an_open_receive_holds_up_no_other_future(rank, size):
    signal = dist.irecv(torch.zeros(1), 1 - rank).get_future()
    time.sleep(0.05 * rank)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    dist.send(torch.ones(1), 1 - rank)
    same(signal.wait(), [torch.ones(1)])


@pytest.mark.parametrize("device", GPUS)
@on_ranks(2)
def test_a_gpu_hooks_calls_precede_the_next_bucket(rank, size, device):
    """As PowerSGD's hook does. Each call has one size, so a wrong order gives a wrong sum."""
    buckets = [place(torch.full([9], 10.0**n), device) for n in range(4)]

    def hook(done):
        time.sleep(0.03 * (1 - rank))
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    futures = []
    for bucket in buckets:
        time.sleep(0.02 * rank)
        futures.append(dist.all_reduce(bucket, async_op=True).get_future().then(hook))
    torch.futures.wait_all(futures)
    same(buckets, [torch.full([9], 4 * 10.0**n) for n in range(4)])
