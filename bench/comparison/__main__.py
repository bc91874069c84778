"""The command line of bench/compare."""

from __future__ import annotations

import argparse
import json
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TypeVar

from . import recovery, report
from .cells import FLOAT32, Stage, Table, cross, parse_size
from .contenders import CONTENDERS, Contender, Places, forced
from .modes import MAIN, MODES, OTHERS, Mode, Series
from .race import Race, Rules

T = TypeVar("T")
STEPS = ["ring", "token", "fsdp", "ddp"]


def listed(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse_list(text: str) -> list[T]:
        try:
            return list(dict.fromkeys(parse(item.strip().lower()) for item in text.split(",")))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_list


def one_of(names: list[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise ValueError(f"'{text}' is not one of {', '.join(names)}")
        return text

    return parse


def positive(text: str) -> int:
    if not text.strip().isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def expression(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"'{text}': {error}") from error


def parse_arguments() -> argparse.Namespace:
    purposes = {name: mode.purpose for name, mode in MODES.items()} | {"recovery": recovery.PURPOSE}
    parser = argparse.ArgumentParser(
        prog="bench/compare",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="Times Tutti, its peers and the floor side by side. Lists take commas.",
        epilog="modes:\n" + "\n".join(f"  {n:16} {purpose}" for n, purpose in purposes.items()),
    )
    add = parser.add_argument
    add("mode", nargs="?", default="cells", choices=purposes, metavar="MODE", help="default: cells")
    add("-p", "--prefix", type=Path, help="an installed Tutti or a build folder (default: build)")
    add("--before", type=Path, metavar="PREFIX", help="another Tutti, for the contender 'before'")
    add("-n", "--ranks", type=listed(Stage.parse), help="such as 2,4,8, or layouts: 2x4,3+1")
    add("-w", "--who", type=listed(one_of([*CONTENDERS])), help=", ".join(CONTENDERS))
    add("-c", "--collectives", type=listed(one_of([*MAIN, *OTHERS, *STEPS])))
    add("-s", "--sizes", type=listed(parse_size), help="bytes of the larger buffer: 32,16K,1M")
    add(
        "--tables",
        type=expression,
        default="",
        metavar="REGEX",
        help="only the tables with such a title",
    )
    add("-r", "--rounds", type=positive, help="turns that each contender gets on a cell")
    add("-t", "--budget", type=positive, metavar="MS", help="milliseconds for one turn")
    add("--patience", type=positive, metavar="S", help="seconds after which a turn is cut off")
    add("--mbit", type=positive, help="shape the links between machines to this rate")
    add(
        "-o",
        "--out",
        type=Path,
        help="writes OUT.txt, .json and .png (default: build/compare-MODE)",
    )
    add("--no-plot", action="store_true")
    # bench/compare passes these.
    for place in ("build", "ompi", "mpich", "impi", "timers", "python", "nccl"):
        add(f"--{place}", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def narrowed(series: Series, options: argparse.Namespace) -> Series:
    contenders = options.who or series.contenders
    collectives = options.collectives or series.collectives
    if series.datatype != FLOAT32:  # MPI and the floor lack the others.
        contenders = [name for name in contenders if CONTENDERS[name].timer in ("ucc", "")]
        collectives = [name for name in collectives if name in series.collectives]
    sizes = options.sizes or series.sizes
    return replace(series, contenders=contenders, collectives=collectives, sizes=sizes)


def chosen_series(mode: Mode, options: argparse.Namespace) -> list[Series]:
    wanted = [
        narrowed(series, options)
        for series in mode.series
        if re.search(options.tables, series.title, re.IGNORECASE)
        and not (options.collectives and series.collectives == ["ddp"])
    ]
    return [series for series in wanted if series.contenders and series.collectives]


def heats(
    mode: Mode, all_series: list[Series], places: Places
) -> list[tuple[dict[str, Contender], list[Series]]]:
    """Sets of contenders that are started together, each with the tables that it fills."""
    entrants = {name: CONTENDERS[name] for series in all_series for name in series.contenders}
    for contender in entrants.values():
        if contender.library and not contender.library_file(places).exists():
            sys.exit(f"bench/compare: {contender.library_file(places)} does not exist")
    if not mode.forces:
        return [(entrants, all_series)]
    fields = {name: entrants | forced(places, name) for name in all_series[0].collectives}
    return [
        (field, [replace(all_series[0], contenders=[*field], collectives=[name])])
        for name, field in fields.items()
    ]


class Record:
    """The results so far, on the screen and in files. A run that is cut short keeps them."""

    def __init__(self, stem: Path) -> None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        self.stem = stem
        self.tables: list[Table] = []
        self.text = ""

    def say(self, text: str) -> None:
        print(text, flush=True)
        self.text += text + "\n"

    def save(self) -> None:
        Path(f"{self.stem}.txt").write_text(self.text)
        Path(f"{self.stem}.json").write_text(json.dumps([*map(report.as_json, self.tables)]) + "\n")


def run_series(race: Race, series: Series, stage: Stage, record: Record) -> None:
    roles = {name: race.entrants[name].role for name in series.contenders}
    table = Table(series.title, stage, roles)
    record.tables.append(table)
    record.say(report.header(table))
    race.start(series.contenders)
    for cell in cross(series.collectives, series.sizes, series.datatype):
        table.rows[cell] = race.run(series.contenders, cell, series.memory, series.style)
        record.say(report.row(table, cell))
    record.say(report.footer(table))


def we_failed(table: Table) -> bool:
    ours = [name for name, role in table.roles.items() if role in ("us", "floor")]
    return any(outcomes[name].verdict for outcomes in table.rows.values() for name in ours)


def main() -> int:
    options = parse_arguments()
    prefix = (options.prefix or options.build).resolve()
    before = (options.before or prefix).resolve()
    mpis = options.ompi, options.mpich, options.impi
    places = Places(prefix, *mpis, options.timers, options.python, before, options.nccl)
    record = Record(options.out or options.build / f"compare-{options.mode}")
    if options.mode == "recovery":
        sound = recovery.compare(options, places, record.say)
        Path(f"{record.stem}.txt").write_text(record.text)
        return int(not sound)
    mode = MODES[options.mode]
    all_series = chosen_series(mode, options)
    if not all_series:
        sys.exit(f"bench/compare: no table of '{options.mode}' has '{options.tables}' in its title")
    rules = Rules(
        options.rounds or mode.rules.rounds,
        options.budget / 1000 if options.budget else mode.rules.budget,
        options.patience or mode.rules.patience,
    )
    gpu = any(series.memory != "host" for series in all_series)
    for sign in (signal.SIGTERM, signal.SIGINT):
        signal.signal(sign, lambda number, _: sys.exit(128 + number))

    layouts = options.ranks or [*map(Stage.parse, mode.ranks)]
    if options.mode.startswith("torch") and options.prefix:
        sys.exit(f"bench/compare: '{options.mode}' takes no --prefix")
    for layout, (entrants, tables) in product(layouts, heats(mode, all_series, places)):
        stage = replace(layout, link_mbit=(options.mbit or mode.link_mbit) if layout.on_rig else 0)
        race = Race(entrants, stage, places, rules, gpu)
        try:
            for series in tables:
                run_series(race, series, stage, record)
        finally:
            record.save()
            race.close()
    if mode.forces:
        record.say("\nAll tables: " + report.summary(record.tables))
        record.save()
    if not options.no_plot:
        from .plot import draw  # matplotlib takes a second to load.

        draw(record.tables, Path(f"{record.stem}.png"))
    return int(any(map(we_failed, record.tables)))


if __name__ == "__main__":
    sys.exit(main())
