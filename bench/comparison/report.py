"""Turns outcomes into ratios, a text table and JSON."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from .cells import Cell, Table
from .limits import LINK_BOUND_SIZE

Ratio = Callable[[Cell], "float | None"]
CELL_WIDTH = 24


def ratio(table: Table, above: str, below: str, cell: Cell) -> float | None:
    """The best time of one role over the best of another."""
    top, bottom = table.best(cell, above), table.best(cell, below)
    return top / bottom if top and bottom else None


def ratios(table: Table) -> dict[str, Ratio]:
    """The columns after the times. "peer" is the best peer of each cell."""
    roles = set(table.roles.values())
    pairs = (("peer", "us"), ("us", "floor"), ("peer", "floor"))
    return {f"{a}/{b}": partial(ratio, table, a, b) for a, b in pairs if {a, b} <= roles}


def known(table: Table, column: Ratio) -> dict[Cell, float]:
    return {cell: value for cell in table.rows if (value := column(cell))}


def microseconds(time: float) -> str:
    return f"{time:,.{3 if time < 1 else 2 if time < 10 else 1 if time < 100 else 0}f}"


def line(table: Table, first: str, columns: list[str]) -> str:
    widths = [max(len(name), 8) + 2 for name in [*table.roles, *ratios(table)]]
    return f"{first:{CELL_WIDTH}}" + "".join(
        f"{c:>{w}}" for c, w in zip(columns, widths, strict=True)
    )


def header(table: Table) -> str:
    names = [*table.roles, *ratios(table)]
    return f"\n{table.title}, {table.stage} (microseconds)\n{line(table, 'cell', names)}"


def row(table: Table, cell: Cell) -> str:
    times = [
        microseconds(o.time) if o.time else o.verdict or "-" for o in table.rows[cell].values()
    ]
    values = [column(cell) for column in ratios(table).values()]
    return line(table, str(cell), times + [f"{value:.2f}" if value else "-" for value in values])


def over_base(table: Table, name: str, base: str, cell: Cell) -> float | None:
    time, unit = table.rows[cell][name].time, table.best(cell, base)
    return time / unit if time and unit else None


def base_role(table: Table) -> str:
    """The role that times are measured against."""
    roles = [role for role in ("floor", "us", "peer", "aside") if role in table.roles.values()]
    return max(roles, key=lambda role: sum(bool(table.best(cell, role)) for cell in table.rows))


def mean(table: Table, column: Ratio) -> float | None:
    values = known(table, column).values()
    return statistics.geometric_mean(values) if values else None


def root_traffic(table: Table) -> list[str]:
    casts = [c for c in table.rows if c.collective == "bcast" and c.size >= LINK_BOUND_SIZE]
    sent = {n: [table.rows[c][n].bytes_sent / c.size for c in casts] for n in table.roles}
    most = [f"{name} {max(shares):.2f}" for name, shares in sent.items() if any(shares)]
    return [f"Most sent by the root of a large bcast, over its size: {', '.join(most)}"] * any(most)


def peak_memory(table: Table) -> list[str]:
    peaks = [(name, o.peak_bytes) for row in table.rows.values() for name, o in row.items()]
    known = [f"{name} {peak / 2**20:.0f}" for name, peak in peaks if peak]
    return [f"Most resident memory of rank 0, in MiB: {', '.join(known)}"] * any(known)


def summary(tables: list[Table]) -> str:
    leads = [
        (lead, str(cell))
        for table in tables
        for cell, lead in known(table, partial(ratio, table, "peer", "us")).items()
    ]
    if not leads:
        return "No cell has a time of both Tutti and a peer."
    values = [lead for lead, _ in leads]
    behind = [sum(lead * margin < 1 for lead in values) for margin in (1, 1.05, 1.1)]
    return (
        f"{statistics.geometric_mean(values):.2f} times the best peer's speed over {len(values)} "
        f"cells. Worst: {min(leads)[1]} at {min(values):.2f}. Behind in {behind[0]}, by over 5% "
        f"in {behind[1]}, by over 10% in {behind[2]}."
    )


def footer(table: Table) -> str:
    base = base_role(table)
    columns: list[Ratio] = [partial(over_base, table, name, base) for name in table.roles]
    means = [mean(table, column) for column in [*columns, *ratios(table).values()]]
    lines = [line(table, f"geomean, over {base}", [f"{m:.2f}" if m else "-" for m in means])]

    if "peer/us" in ratios(table):
        lines.append(summary([table]))
    if table.stage.on_rig:
        lines += root_traffic(table)
    lines += peak_memory(table)
    troubles: dict[tuple[str, str, str], list[Cell]] = {}
    for cell, outcomes in table.rows.items():
        for name, outcome in outcomes.items():
            if outcome.verdict:
                troubles.setdefault((name, outcome.verdict, outcome.reason), []).append(cell)
    for (name, verdict, reason), cells in troubles.items():
        more = f" and {len(cells) - 1} more" if len(cells) > 1 else ""
        lines.append(f"{name}: {verdict} on {cells[0]}{more}: {reason[:400]}")
    return "\n".join(lines)


def as_json(table: Table) -> dict[str, object]:
    return {
        "title": table.title,
        "ranks": table.stage.layout,
        "link_mbit": table.stage.link_mbit,
        "roles": table.roles,
        "geomeans": {name: mean(table, column) for name, column in ratios(table).items()},
        "cells": [
            {
                "collective": cell.collective,
                "bytes": cell.size,
                "datatype": cell.datatype,
                "contenders": {n: {"time": o.time, **asdict(o)} for n, o in outcomes.items()},
            }
            for cell, outcomes in table.rows.items()
        ],
    }
