"""What is timed (a cell), where (a stage), and what came of it."""

from __future__ import annotations

import re
import statistics
from dataclasses import dataclass, field

UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
WITHOUT_DATA = ("barrier", "fanin", "fanout", "team", "ddp", "token", "fsdp")
FLOAT32 = "float32"  # the only datatype that every contender has


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) *([kmg]?)(?:i?b)?", text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a size such as 32, 16K or 1MiB")
    if not 4 <= (size := int(match[1]) * UNITS[match[2]]) <= 1 << 32:
        raise ValueError(f"{text} is outside 4 B to 4 GiB")
    return size


def size_text(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:g} {name}"
    return f"{size} B"


@dataclass(frozen=True)
class Cell:
    collective: str
    size: int  # bytes of the larger buffer
    datatype: str = FLOAT32

    def __str__(self) -> str:
        return f"{self.collective} {size_text(self.size)}" if self.size else self.collective


def cross(collectives: list[str], sizes: list[int], datatype: str) -> list[Cell]:
    return [
        Cell(collective, size, datatype)
        for collective in collectives
        for size in ([0] if collective in WITHOUT_DATA else sizes)
    ]


@dataclass(frozen=True)
class Stage:
    """The ranks of one run: all on this machine, or spread over the machines of scripts/rig."""

    machines: tuple[int, ...]  # ranks on each
    link_mbit: int = 0  # zero leaves the links unshaped

    @staticmethod
    def parse(layout: str, link_mbit: int = 0) -> Stage:
        if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", layout):
            return Stage((int(match[2]),) * int(match[1]), link_mbit)
        if re.fullmatch(r"[1-9]\d*(\+[1-9]\d*)*", layout):
            return Stage(tuple(map(int, layout.split("+"))), link_mbit)
        raise ValueError(f"'{layout}' is not a number of ranks or a layout such as 2x4 or 3+1")

    def __post_init__(self) -> None:
        if not 2 <= self.ranks <= 1024:
            raise ValueError(f"a comparison takes 2 to 1024 ranks, not {self.ranks}")

    @property
    def ranks(self) -> int:
        return sum(self.machines)

    @property
    def on_rig(self) -> bool:
        return len(self.machines) > 1

    @property
    def layout(self) -> str:
        if self.on_rig and len(set(self.machines)) == 1:
            return f"{len(self.machines)}x{self.machines[0]}"
        return "+".join(map(str, self.machines))

    def __str__(self) -> str:
        links = f", links of {self.link_mbit} Mbit/s" if self.link_mbit else ""
        return f"{self.layout} ranks{links}"


@dataclass
class Outcome:
    """One contender's rounds on one cell."""

    rounds: list[float] = field(default_factory=list)  # each round's median, in microseconds
    calls: int = 0
    bytes_sent: float = 0  # for each call, by the first machine
    peak_bytes: int = 0  # that the first rank has had resident; only for a training step
    verdict: str = ""  # "refused", "wrong", "timeout" or "failed" if there is no time
    reason: str = ""

    @property
    def time(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds and not self.verdict else None


@dataclass
class Table:
    """The outcomes of one series of cells on one stage."""

    title: str
    stage: Stage
    roles: dict[str, str]  # of each contender: "us", "peer", "floor" or "aside"
    rows: dict[Cell, dict[str, Outcome]] = field(default_factory=dict)

    def best(self, cell: Cell, role: str) -> float | None:
        times = (self.rows[cell][name].time for name in self.roles if self.roles[name] == role)
        return min((time for time in times if time), default=None)
