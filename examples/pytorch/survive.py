"""Data-parallel training that goes on when a rank dies, and takes a new process in.

    python survive.py [--device cuda] [--victim RANK]

This starts four ranks, kills one, and starts a fifth process that joins. It then trains once more
in one process, with the same members at each step, and compares the losses.
"""

import argparse
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import tutti_torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

RANKS, BATCH, LEARNING_RATE = 4, 32, 0.05
STEPS_BETWEEN_EVENTS = 10

# ---- Training ----


def make_model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)


def share(model: nn.Module, weights: torch.Tensor, step: int, rank: int) -> torch.Tensor:
    """The gradient of one rank's batch, and its loss as the last element."""
    inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step * 1000 + rank))
    inputs = inputs.to(weights.device)
    vector_to_parameters(weights, model.parameters())
    loss = (model(inputs) - inputs[:, :4].sum(1, keepdim=True).sin()).square().mean()
    gradients = torch.autograd.grad(loss, [*model.parameters()])
    return parameters_to_vector([*gradients, loss.detach()])


def publish_ticket(path: Path) -> None:
    """Whoever can read the file can join."""
    if dist.get_rank() == 0:
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(tutti_torch.ticket())
        os.replace(file.name, path)


def train(device: torch.device, ticket: Path, joins: bool) -> Iterator[tuple[int, int, float]]:
    """Yields each step's number, its ranks and its loss. A step that is repeated comes again."""
    model = make_model(device)
    weights = parameters_to_vector(model.parameters()).detach()
    previous, step, changed, has_weights = weights, 0, True, not joins
    if joins:
        step = tutti_torch.join(ticket.read_bytes()).step or 0

    while True:
        try:
            if changed:  # Survivors keep their order, so rank 0 has the weights.
                publish_ticket(ticket)
                dist.broadcast(weights.clone() if has_weights else weights, 0)
            total = share(model, weights, step, dist.get_rank())
            dist.all_reduce(total, dist.ReduceOp.AVG)
            if device.type == "cuda":  # There, a call may fail after it has returned.
                torch.cuda.synchronize()
                tutti_torch.check()
            previous, weights = weights, weights - LEARNING_RATE * total[:-1]
            step, has_weights = step + 1, True
            yield step, dist.get_world_size(), total[-1].item()
            change = tutti_torch.grow(step=step)
            changed = bool(change.lost or change.joined)
        except tutti_torch.DroppedError:
            raise
        except dist.DistBackendError:
            change, changed = tutti_torch.recover(step=step), True
        if change.step is not None and change.step < step:  # Some survivor lacks our last step.
            weights, step = previous, change.step


# ---- The demonstration ----


def be_rank(rank: int | None, port: int, options: Any, ticket: Path, reports: Any) -> None:
    torch.set_num_threads(1)
    device = torch.device(options.device)
    if device.type == "cuda":
        device = torch.device("cuda", (rank or 0) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if rank is not None:  # Rank 0 holds the store.
        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("tutti", address, rank=rank, world_size=RANKS)

    has_shrunk, steps_since = rank is None, 0
    for step, size, loss in train(device, ticket, joins=rank is None):
        if reports:
            reports.send((step, size, loss))
        has_shrunk |= size < RANKS
        steps_since += has_shrunk and size == RANKS
        if steps_since == STEPS_BETWEEN_EVENTS:
            break
    dist.destroy_process_group()
    if reports:
        reports.send(None)


def replay(sizes: list[int], device: torch.device) -> Iterator[float]:
    model = make_model(device)
    weights = parameters_to_vector(model.parameters()).detach()
    for step, size in enumerate(sizes):
        total = sum(share(model, weights, step, rank) for rank in range(size)) / size
        weights = weights - LEARNING_RATE * total[:-1]
        yield total[-1].item()


def demonstrate(options: Any, ticket: Path) -> dict[int, tuple[int, float]]:
    """Returns the ranks and the loss of each step, as a survivor has seen them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    reports, writer = multiprocessing.Pipe(duplex=False)
    witness = (options.victim + 1) % RANKS

    def start(rank: int | None) -> Any:
        arguments = rank, port, options, ticket, writer if rank == witness else None
        process = multiprocessing.get_context("fork").Process(target=be_rank, args=arguments)
        process.daemon = True
        process.start()
        return process

    processes = [start(rank) for rank in range(RANKS)]
    writer.close()
    history: dict[int, tuple[int, float]] = {}
    while report := reports.recv():
        step, size, loss = report
        if size != history.get(step - 1, [0])[0]:
            print(f"step {step}: {size} ranks, loss {loss:.6f}", flush=True)
        history[step] = size, loss
        if step == STEPS_BETWEEN_EVENTS and len(processes) == RANKS:
            print(f"killing rank {options.victim}", flush=True)
            os.kill(processes.pop(options.victim).pid, signal.SIGKILL)
        if len(processes) < RANKS and history.get(step - STEPS_BETWEEN_EVENTS, [RANKS])[0] < RANKS:
            print("starting a new process", flush=True)
            processes.append(start(None))
    for process in processes:
        process.join()
        if process.exitcode:
            raise SystemExit(f"a rank has ended with status {process.exitcode}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--victim", type=int, choices=range(RANKS), default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        history = demonstrate(options, Path(folder, "ticket"))

    sizes, losses = zip(*history.values(), strict=True)
    due = [*replay([*sizes], torch.device(options.device))]
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(due), rtol=1e-4, atol=0)
    print(f"step {len(losses)}: loss {losses[-1]:.6f}")
    print("all losses match those of a run with the same members at each step")


if __name__ == "__main__":
    main()
