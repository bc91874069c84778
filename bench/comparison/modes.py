"""The comparisons on offer: one mode for each of Tutti's speed targets."""

from __future__ import annotations

import platform
from dataclasses import dataclass, field, replace

from .cells import FLOAT32
from .race import Rules

KIB, MIB = 1 << 10, 1 << 20
SIZES = [32, KIB, 16 * KIB, 128 * KIB, MIB, 32 * MIB]
MAIN = ["barrier", "allreduce", "bcast", "allgather", "alltoall", "reduce_scatter"]
OTHERS = ["allgatherv", "alltoallv", "fanin", "fanout", "gather", "gatherv", "reduce"]
OTHERS += ["reduce_scatterv", "scatter", "scatterv"]


@dataclass(frozen=True)
class Series:
    """One table of a mode."""

    title: str
    contenders: list[str]
    collectives: list[str] = field(default_factory=lambda: MAIN)
    sizes: list[int] = field(default_factory=lambda: SIZES)
    memory: str = "host"
    style: str = "plain"
    datatype: str = FLOAT32


@dataclass(frozen=True)
class Mode:
    purpose: str
    series: list[Series]
    ranks: list[str] = field(default_factory=lambda: ["2"])
    link_mbit: int = 0
    rules: Rules = Rules(rounds=7, budget=0.015, patience=4)
    forces: bool = False  # each collective's own algorithms are the peers


def simple(purpose: str, contenders: list[str], collectives: list[str] = MAIN) -> Mode:
    return Mode(purpose, [Series(purpose, contenders, collectives)])


def with_bfloat16(series: Series) -> list[Series]:
    """Its sums are timed in bfloat16 too, by the contenders that have that type."""
    sums = ["allreduce", "reduce_scatter"]
    title = f"{series.title}, bfloat16"
    return [series, replace(series, title=title, collectives=sums, datatype="bfloat16")]


GPU_KINDS = ["", "-mng", "-async", "-vmm", "-stitched", "-vmm-private", "-stitched-private"]
GPU_UCC = ["tutti", "ucc", "ucc-ucp"]
GPU = Series("GPU", GPU_UCC, MAIN[1:], [*SIZES, 256 * MIB], "cuda")
GPU_SERIES = [
    replace(
        GPU,
        title="GPU, posted from the host",
        contenders=[*GPU_UCC, "ompi", "ompi-ucx"],
        collectives=MAIN,
    ),
    *(
        Series(
            f"GPU bandwidth, cuda{kind}",
            ["tutti", "copy"],
            ["allreduce", "allgather", "alltoall"],
            [256 * MIB],
            f"cuda{kind}",
        )
        for kind in GPU_KINDS
    ),
    replace(GPU, title="GPU, after a kernel", sizes=[32, 16 * KIB, MIB], style="kernel"),
    Series(
        "GPU, after a kernel and no barrier, from the last start",
        GPU_UCC,
        ["allreduce"],
        [32, 16 * KIB, MIB],
        "cuda",
        "straggling",
    ),
    replace(GPU, title="GPU, triggered", style="triggered"),
    replace(
        GPU,
        title="GPU, triggered after a kernel",
        collectives=["allreduce"],
        style="kernel-triggered",
    ),
    replace(GPU, title="NCCL", contenders=["tutti", "nccl"]),
]
INTEL_MPI = ["impi"] if platform.machine() == "x86_64" else []
ONE_MACHINE = ["tutti", "floor", "ucc", "ompi", "ompi-ucx", "mpich", *INTEL_MPI]
OVERLAP = Series("A small allreduce behind this call", ["tutti", "ucc"], ["allreduce", "bcast"])
CROWD = replace(OVERLAP, collectives=["allreduce"], sizes=[4000, 40000])
OVERLAP_SERIES = [
    replace(OVERLAP, sizes=[MIB, 32 * MIB], style="behind"),
    replace(OVERLAP, title="A pipeline of 8 calls", sizes=SIZES[1:], style="pipeline"),
    replace(CROWD, title="1,000 and 10,000 calls in flight", style="crowd"),
    replace(CROWD, title="The same with a tag each", style="crowd-tagged"),
]
SENDERS = ["tutti", "ompi", "ompi-ucx", "mpich"]
NETWORK = ["tutti", "ucc", "ucc-hier", "ompi", "ompi-han", "ompi-ucx", "mpich"]
SLOW_RULES = Rules(rounds=3, budget=0.02, patience=20)


def torch_mode(purpose: str, memory: str) -> Mode:
    """The training step comes first, so that the peak of memory is its own."""
    contenders = ["torch-tutti", "gloo", "gloo-batch"]
    step = Series("A DDP step of ResNet-18", contenders, ["ddp"], memory=memory)
    cells = replace(
        step,
        title="PyTorch's collectives",
        collectives=["allreduce", "allgather", "reduce_scatter", "alltoall"],
        sizes=[KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB],
    )
    return Mode(purpose, [step, cells], rules=Rules(rounds=5, budget=0.02, patience=60))


def streams_mode(purpose: str, contenders: list[str]) -> Mode:
    """Steps of a small kernel and a call of NCCL's API, on one stream."""
    sizes = [KIB, 16 * KIB, 128 * KIB, MIB, 16 * MIB, 256 * MIB]
    cells = Series("", contenders, [*MAIN[1:], "ring"], sizes, "cuda")
    styles = {"graph": "From a graph", "eager": "Eager"}
    series = [replace(cells, title=title, style=style) for style, title in styles.items()]
    return Mode(purpose, series, ["2", "4", "8"], rules=Rules(1, 0.01, 10))


MODES = {
    "cells": Mode("The main cells", with_bfloat16(Series("The main cells", ONE_MACHINE))),
    "mappable": Mode(
        "Buffers from tutti_mem_alloc, against the floor",
        [Series("Mappable buffers", ["tutti-mappable", "floor-peer"], MAIN[1:], SIZES[3:])],
    ),
    "others": simple("The other ten collectives", ["tutti", "ucc"], OTHERS),
    "mpi": simple(
        "MPI_Allreduce through Open MPI",
        ["ompi+tutti", "ompi+ucc", "ompi", "ompi-ucx"],
        ["allreduce"],
    ),
    "launcher": Mode(
        "Each MPI under tutti, against its own collectives",
        [Series(f"Under {mpi}", [f"tutti-{mpi}", mpi]) for mpi in ["ompi", "mpich", *INTEL_MPI]],
    ),
    "unknown": simple("Memory type unknown, against stated", ["tutti-unknown", "tutti-host"]),
    "ucp": simple("TL UCP alone, over UCX's shared memory", ["tutti-ucp", "ucc"]),
    "overlap": Mode("Calls of one team that are open at once", OVERLAP_SERIES),
    "sends": Mode(
        "A send and its answer",
        [Series("Ping-pong", SENDERS, ["bcast"], [8, *SIZES[1:]], style="pingpong")],
    ),
    "before": simple("The main cells, against the Tutti under --before", ["tutti", "before"]),
    "team": simple("Creating and destroying a team", ["tutti", "ucc"], ["team"]),
    "gpu": Mode("GPU buffers of every kind", GPU_SERIES, ["2", "4", "8"], rules=Rules(1, 0.02, 4)),
    "streams": streams_mode(
        "Calls on a stream, against NVIDIA's NCCL", ["tutti-nccl", "nvidia", "nvidia-wide"]
    ),
    "streams-threads": streams_mode(
        "The same with ranks that are threads", ["tutti-threads", "nvidia-threads"]
    ),
    "streams-bare": Mode(
        "A small allreduce on a stream, against a bare kernel",
        [
            replace(series, collectives=["allreduce"], sizes=[KIB])
            for series in streams_mode("", ["tutti-nccl", "bare"]).series
        ],
        ["2", "4", "8"],
        rules=Rules(3, 0.01, 10),
    ),
    "streams-network": replace(
        streams_mode(
            "Calls on a stream between machines, against NCCL over its sockets",
            ["tutti-sockets", "nvidia-sockets", "nvidia-helped"],
        ),
        ranks=["2x2", "2x4"],
        rules=Rules(1, 0.02, 20),
    ),
    "torch": torch_mode("torch.distributed from Python, against Gloo", "host"),
    "torch-gpu": torch_mode("The same on CUDA tensors", "cuda"),
    "torch-streams": Mode(
        "Models' steps and a pipeline's send, against PyTorch's backend on NVIDIA's NCCL",
        [
            Series(
                "PyTorch on streams",
                ["torch-tutti-cuda", "torch-nvidia"],
                ["token", "ring", "fsdp"],
                [16 * MIB],
                "cuda",
            )
        ],
        ["2", "4"],
        rules=Rules(3, 0.05, 60),
    ),
    "network": Mode(
        "Several machines",
        with_bfloat16(Series("Several machines", NETWORK)),
        ["2x4", "4x1"],
        0,
        SLOW_RULES,
    ),
    "shaped": Mode(
        "Several machines, on links of 1 Gbit/s",
        with_bfloat16(Series("Several machines", [*NETWORK, "links"])),
        ["2x4", "4x1"],
        1000,
        SLOW_RULES,
    ),
    "choice": Mode(
        "The default algorithm against each forced one",
        [Series("Default choice", ["tutti"])],
        ["2x4", "4x1"],
        rules=SLOW_RULES,
        forces=True,
    ),
    "mcast": Mode(
        "Bcast by multicast, on links of 100 Mbit/s",
        [
            Series(
                "Multicast (tutti-loss: 1% lost)",
                ["tutti-mcast", "tutti-loss", "ucc", "ompi", "ompi-ucx", "ompi-chain", "links"],
                ["bcast"],
                [MIB, 4 * MIB],
            )
        ],
        ["8x1"],
        100,
        SLOW_RULES,
    ),
}
