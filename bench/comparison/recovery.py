"""bench/compare recovery: from a rank's SIGKILL to the end of the new team's first allreduce."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .cells import Stage
from .contenders import CONTENDERS, RIG, Places, environment

PURPOSE = "From a rank's death to the next allreduce, against ULFM and torchrun"
WHO = ["tutti", "ompi", "gloo"]
TITLES = {"tutti": "Tutti", "ompi": "Open MPI's ULFM", "gloo": "torchrun's restart"}


def command(who: str, stage: Stage, places: Places, log: Path, victim: int) -> list[str]:
    if who == "gloo":
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --max-restarts 1"
        program = [str(Path(__file__).with_name("torch_survivor.py")), str(log), str(victim)]
        return ["env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", str(places.python)] + [
            *launcher.split(),
            f"--nproc-per-node={stage.ranks}",
            *program,
        ]
    variables = environment(CONTENDERS[who], stage, places, gpu=False)
    program = ["env", *(f"{name}={value}" for name, value in variables.items())]
    program += [str(places.timers / f"survivor-{who}"), str(log), str(victim), f"{log}.board"]
    if who == "ompi":
        launcher = "env OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
        options = f"--with-ft ulfm --oversubscribe --bind-to none -n {stage.ranks}"
        job = [*launcher.split(), str(places.ompi / "bin/mpirun"), *options.split(), *program]
        job += ["0", "0"]
    else:
        machines = [m for m, ranks in enumerate(stage.machines) for _ in range(ranks)]
        lines = [shlex.join([*program, str(r), str(stage.ranks)]) for r in range(stage.ranks)]
        if stage.on_rig:
            lines = [
                f"on m{m} {shlex.quote(line)}" for m, line in zip(machines, lines, strict=True)
            ]
        job = ["sh", "-c", " & ".join([*lines, "wait"])]
    return [str(RIG), stage.layout, *job] if stage.on_rig else job


def measure(who: str, stage: Stage, places: Places, victim: int, patience: float) -> float | None:
    """Seconds until the last survivor has summed, or None if one has not."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        Path(f"{log}.board").touch()
        with subprocess.Popen(
            command(who, stage, places, log, victim),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as job:
            try:
                job.wait(patience)
            except subprocess.TimeoutExpired:
                pass
            finally:
                if job.poll() is None:
                    os.killpg(job.pid, signal.SIGTERM)
        events = [line.split() for line in log.read_text().splitlines()]
    killed, summed = ([float(t) for e, t in events if e == name] for name in ("killed", "summed"))
    return max(summed) - killed[0] if killed and len(summed) >= stage.ranks - 1 else None


def compare(options: argparse.Namespace, places: Places, say: Callable[[str], None]) -> bool:
    """Each round kills another rank, from rank 0 on. Returns whether Tutti always recovered."""
    if unknown := set(options.who or []) - set(WHO):
        sys.exit(f"bench/compare: 'recovery' takes {', '.join(WHO)}, not {', '.join(unknown)}")
    sound = True
    for stage in options.ranks or [Stage.parse("8"), Stage.parse("4x2")]:
        say(f"{PURPOSE}: {stage.layout}")
        entrants = [who for who in options.who or WHO if who != "gloo" or not stage.on_rig]
        times: dict[str, list[float | None]] = {who: [] for who in entrants}
        for turn in range(options.rounds or stage.ranks):
            for who in entrants:
                if who != "gloo" or not turn:  # A restart takes many seconds.
                    patience = options.patience or (120 if who == "gloo" else 15)
                    times[who].append(measure(who, stage, places, turn % stage.ranks, patience))
        for who, all_times in times.items():
            ms = [1000 * seconds for seconds in all_times if seconds is not None]
            figures = (
                f"median {statistics.median(ms):.1f} ms, worst {max(ms):.1f} ms, " if ms else ""
            )
            say(f"  {TITLES[who]:20} {figures}recovered in {len(ms)} of {len(all_times)} runs")
        sound &= None not in times.get("tutti", [])
    return sound
