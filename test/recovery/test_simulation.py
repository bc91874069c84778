"""The protocol of agree, shrink and grow, under the seeded schedules of simulation.c."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TUTTI_BUILD", ROOT / "build")).resolve()
SCHEDULES = int(os.environ.get("TUTTI_TEST_SCHEDULES", 4000))


def test_no_schedule_hangs_or_gives_two_answers():
    first = (int(os.environ.get("TUTTI_TEST_SEED", 1)) - 1) * SCHEDULES
    command = [str(BUILD / "test/recovery/simulation"), str(SCHEDULES), str(first)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    seen = json.loads(done.stdout)
    assert seen["largest"] == 1024
    assert all(seen.values()), "the schedules lack some kind of fault or result"
