"""The timer of torch.distributed: bench/timer's method and lines, with every call made from Python.

    BACKEND=gloo [BATCH=y] python torch_timer.py FILE RANKS cpu|cuda [MACHINE...]

It forks the ranks, which meet in the empty FILE. Within scripts/rig, each goes to its MACHINE.
"""

import ctypes
import functools
import mmap
import multiprocessing
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

MIN_CALLS = 3
OVERRUN = 8  # Past this many budgets, one timed call is enough.
STEPS = 4  # Of training, in each turn.
PERIOD = 251  # Of the inputs' values. It divides no block's length.


class Board:
    """The benchmark's own barrier. Between orders the ranks sleep."""

    def __init__(self, size: int) -> None:
        self.size, self.rank, self.meetings = size, 0, 0
        self.words = memoryview(mmap.mmap(-1, 3 * 8 * size)).cast("d")
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(1, size)]
        while self.rank < size - 1 and not os.fork():
            self.rank += 1
        self.source = pipes[self.rank - 1][0] if self.rank else None
        self.targets = [] if self.rank else [end for _, end in pipes]

    def order(self) -> list[str]:
        words = self.source.recv() if self.source else sys.stdin.readline().split()
        for target in self.targets:
            target.send(words)
        return words

    def spread(self) -> None:
        """Ranks that wake together may all land on one core. None stays pinned."""
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[self.rank % len(cores)]])
        os.sched_setaffinity(0, cores)

    def max(self, value: float) -> float:
        self.meetings += 1
        row = (1 + self.meetings % 2) * self.size
        self.words[row + self.rank] = value
        self.words[self.rank] = self.meetings
        while min(self.words[: self.size]) < self.meetings:
            os.sched_yield()
        return max(self.words[row : row + self.size])


@dataclass
class Call:
    run: Callable[[], object]
    write: Callable[[int], object]  # Gives the input new values, from a salt.
    is_right: Callable[[int], bool]


def exchange(messages: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(messages):
        work.wait()


def collective(name: str, size: int, device: torch.device) -> Call:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    block = max(size // 4 // ranks, 1)
    ramp = torch.arange(ranks * block, device=device).remainder(PERIOD).float()
    ours, every = ramp.view(ranks, block)[rank], torch.arange(ranks, device=device)[:, None]
    offsets = sum(range(ranks))

    # Rank r's input is the ramp plus r plus the salt.
    given = ramp[:block] if name == "allgather" else ramp
    source = torch.empty_like(given)
    target = torch.empty_like(ours if name == "reduce_scatter" else ramp)
    due: Callable[[int], torch.Tensor]
    if name == "allreduce":
        run, target = functools.partial(dist.all_reduce, source), source
        due = lambda salt: (ramp + salt) * ranks + offsets  # noqa: E731
    elif name == "allgather":
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        run = functools.partial(gather, target, source)
        due = lambda salt: given + salt + every  # noqa: E731
    elif name == "reduce_scatter":
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        run = functools.partial(scatter, target, source)
        due = lambda salt: (ours + salt) * ranks + offsets  # noqa: E731
    elif name == "alltoall":
        run = functools.partial(dist.all_to_all_single, target, source)
        due = lambda salt: ours + salt + every  # noqa: E731
    elif name == "ring":
        before = (rank - 1) % ranks
        pair = [
            dist.P2POp(dist.isend, source, (rank + 1) % ranks),
            dist.P2POp(dist.irecv, target, before),
        ]
        run = functools.partial(exchange, pair)
        due = lambda salt: ramp + salt + before  # noqa: E731
    else:
        raise NotImplementedError(f"this timer has no {name}")
    return Call(
        run,
        lambda salt: torch.add(given, rank + salt, out=source),
        lambda salt: target.equal(due(salt).flatten()),
    )


def training_step(device: torch.device) -> Call:
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/pytorch/train.py"))
    steps = example["train"]("resnet18", "ddp", device)
    losses = [next(steps)]  # DDP sorts its buckets anew after the first step.
    return Call(lambda: losses.append(next(steps)), abs, lambda _: losses[-1] < losses[0])


def model_step(name: str, device: torch.device) -> Call:
    run, is_right = runpy.run_path(str(Path(__file__).with_name("torch_steps.py")))[name](device)
    return Call(run, abs, lambda _: is_right())


@functools.lru_cache(maxsize=1)
def prepare(name: str, size: int, device: torch.device) -> Call:
    """Tensors last from turn to turn of one cell. Their first call is off the clock."""
    if name == "ddp":
        call = training_step(device)
    else:
        call = collective(name, size, device) if size else model_step(name, device)
    call.write(0)
    call.run()
    return call


def measure(board: Board, call: Call, budget: float, least: int, cuda: bool) -> str:
    times: list[float] = []
    start, spent, salt = time.perf_counter(), 0.0, 0
    while len(times) < least or spent < budget * (OVERRUN if len(times) < MIN_CALLS else 1):
        call.write(salt := (salt + 1) % PERIOD)
        if cuda:
            torch.cuda.synchronize()
        board.max(0)
        began = time.perf_counter()
        call.run()
        if cuda:
            torch.cuda.synchronize()
        took = board.max(time.perf_counter() - began)
        if took > budget or spent > budget / 5:  # A fifth of the budget warms up.
            times.append(took)
        spent = board.max(time.perf_counter() - start)
    if board.max(not call.is_right(salt)):
        return "wrong a rank's result is not the one that is due"
    return f"time {1e6 * statistics.median(times):.4f} {len(times)} 0 -"


def enter_machine(name: str) -> None:
    pid = Path("/run/rig", name).read_text().strip()
    for kind in "net", "uts", "ipc", "mnt":
        with Path("/proc", pid, "ns", kind).open() as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                sys.exit(f"cannot enter machine {name}")


def main(file: str, ranks: str, device_type: str, *machines: str) -> None:
    if os.environ.get("BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    board = Board(int(ranks))
    if machines and board.rank:
        enter_machine(machines[board.rank])
    device, cuda = torch.device(device_type), device_type == "cuda"
    if cuda:
        torch.cuda.set_device(board.rank % torch.cuda.device_count())
    store = dist.FileStore(file)
    dist.init_process_group(
        os.environ["BACKEND"], store=store, rank=board.rank, world_size=board.size
    )
    answer = "ready"
    while True:
        board.max(0)
        if board.rank == 0:
            print("@", answer, flush=True)
        if not (order := board.order()):
            break
        name, size, _, _, microseconds = order
        board.spread()
        try:
            budget, least = int(microseconds) / 1e6, 1 if int(size) else STEPS
            answer = measure(board, prepare(name, int(size), device), budget, least, cuda)
        except RuntimeError as error:
            answer = f"refused {str(error).splitlines()[0]}"
    prepare.cache_clear()  # NCCL waits for its graphs to be freed.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
