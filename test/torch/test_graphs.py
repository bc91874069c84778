"""Calls in CUDA graphs. They need a real GPU."""

import functools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import tutti_torch
from ranks import CUDA, all_gather_single, on_ranks, reduce_scatter_single, same, values
from torch.distributed import _functional_collectives as functional

ALLOCATORS = CUDA[:2]
WIDTH, WORDS = 256, 97


def captured(calls):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = calls()
    return graph, result


@pytest.mark.parametrize("device", ALLOCATORS)
@pytest.mark.parametrize("length", [5, 200_001])
@on_ranks(3)
def test_a_replay_gives_what_eager_calls_give(rank, size, device, length):
    """The capture is the groups' first use of the GPU."""
    pair = dist.new_group([0, 2])
    whole = torch.zeros(size * length, device=device)

    def calls():
        block = whole[:length]
        sums, shared, mean, gathered, swapped = (whole.clone() for _ in range(5))
        scattered, moved = block.clone(), block.clone()
        listed = [block.clone() for _ in range(size)]
        work = dist.all_reduce(sums, async_op=True)
        dist.broadcast(shared[::2], 1)
        if rank != 1:
            dist.all_reduce(mean, dist.ReduceOp.AVG, pair)
        all_gather_single(gathered, block)
        dist.all_gather(listed, block)
        reduce_scatter_single(scattered, whole)
        dist.all_to_all_single(swapped, whole)
        ring = [
            dist.P2POp(dist.isend, block, (rank + 1) % size),
            dist.P2POp(dist.irecv, moved, (rank - 1) % size),
        ]
        for each in [work, *dist.batch_isend_irecv(ring)]:
            each.wait()
        return [sums, shared, mean, gathered, swapped, scattered, moved, *listed]

    graph, results = captured(calls)
    for turn in range(3):
        whole.copy_(values(10 * turn + rank, size * length))
        graph.replay()
        same(results, [due.cpu() for due in calls()])
    tutti_torch.check()


class Model:
    """Blocks that mix the tokens so far, each with an MLP that the ranks split between them."""

    def __init__(self, rank, size, device):
        torch.manual_seed(1)
        self.words = torch.randn(WORDS, WIDTH).to(device)
        ups, downs = torch.randn(2, 4, 4 * WIDTH, WIDTH) / WIDTH**0.5
        self.blocks = [
            (up.chunk(size)[rank].to(device), down.chunk(size)[rank].to(device))
            for up, down in zip(ups, downs, strict=True)
        ]

    @staticmethod
    def times(rows, matrix):
        """Unlike cuBLAS, it gives a row the same bits in a batch of any size."""
        terms = rows[:, None, :] * matrix
        while terms.shape[-1] > 1:
            terms = terms[..., ::2] + terms[..., 1::2]
        return terms[..., 0]

    def logits(self, tokens, memory):
        state = memory.mul_(0.7).add_(self.words[tokens]).clone()
        for up, down in self.blocks:
            part = self.times(self.times(state, up).tanh(), down.T)
            dist.all_reduce(part)
            state += part
        return self.times(state, self.words.roll(1, 1))

    def generate(self, prompts, from_graph):
        tokens = prompts.to(self.words.device)
        memory = self.words.new_zeros(len(prompts), WIDTH)
        step = functools.partial(self.logits, tokens, memory)
        replay = captured(step) if from_graph else None
        steps = []
        for _ in range(12):
            if replay:
                replay[0].replay()
            steps.append((replay[1] if replay else step()).clone())
            tokens.copy_(steps[-1].argmax(1))
        return torch.stack(steps, 1).cpu()


def check_generation(rank, size, device):
    model, prompts = Model(rank, size, device), torch.arange(32)
    eager = model.generate(prompts, False)
    assert len(eager.argmax(2).unique()) > 20
    assert model.generate(prompts, True).equal(eager)
    assert model.generate(prompts[:1], True).equal(eager[:1])


@pytest.mark.parametrize("device", CUDA[:1])
@on_ranks(2)
def test_a_model_on_two_ranks_has_the_same_logits_from_a_graph_and_in_any_batch(rank, size, device):
    check_generation(rank, size, device)


@pytest.mark.parametrize("device", CUDA[:1])
@on_ranks(4)
def test_a_model_on_four_ranks_has_them_too(rank, size, device):
    check_generation(rank, size, device)


@pytest.mark.parametrize("device", CUDA[:1])
@on_ranks(2, quiet=False)
def test_torch_compile_puts_calls_in_its_graphs(rank, size, device):
    from torch._inductor import config

    config.compile_threads = 1
    config.triton.cudagraph_or_error = True

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(tensor):
        return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 1

    for turn in range(5):
        same(
            step(values(turn + rank, 99).to(device)),
            2 * (values(turn, 99) + values(turn + 1, 99)) + 1,
        )


@pytest.mark.parametrize("device", CUDA[:1])
@on_ranks(2, quiet=False)
def test_a_failed_replay_is_an_error_that_shows_both_calls(rank, size, device):
    tensor = torch.ones(9 + rank, device=device)
    graph, _ = captured(lambda: dist.all_reduce(tensor))
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(dist.DistBackendError, match="(?=.*of 36 bytes).*of 40 bytes"):
        tutti_torch.check()
    time.sleep(1.5)  # An error that has been read ends no process.


@on_ranks(2, quiet=False)
def ignore_a_failed_replay(rank, size, device):
    tensor = torch.ones(9 + rank, device=device)
    signal.signal(signal.SIGABRT, signal.SIG_DFL)
    captured(lambda: dist.all_reduce(tensor))[0].replay()
    time.sleep(5)
    os._exit(0)


@pytest.mark.parametrize("device", CUDA[:1])
def test_a_failed_replay_that_nobody_asks_about_ends_the_process(capfd, device):
    with pytest.raises(AssertionError, match="so the process ends: .*disagree"):
        ignore_a_failed_replay(capfd, device=device)
