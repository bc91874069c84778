"""What a job's start costs with 64 to 1,024 ranks, by count and not by time."""

import math
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("TUTTI_BUILD", ROOT / "build")).resolve() / "test/bootstrap"
SIZES = [64, 300, 1024]
RANKS_A_MACHINE = 8


def count(program, *arguments):
    variables = {"UCC_TLS": "count,shm", "UCC_LINK_TIMEOUT": "inf"}
    done = subprocess.run(
        [PROGRAMS / program, *map(str, arguments)],
        env=os.environ | variables | {"UCC_COMPONENT_PATH": str(PROGRAMS)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return {name: float(value) for name, value in map(str.split, done.stdout.splitlines())}


@pytest.fixture(scope="module")
def teams():
    return {ranks: count("count_team", ranks, RANKS_A_MACHINE) for ranks in SIZES}


def for_a_further_rank(teams, name):
    return (teams[SIZES[-1]][name] - teams[SIZES[0]][name]) / (SIZES[-1] - SIZES[0])


@pytest.mark.parametrize("name", ["sent", "received", "kept", "peak"])
def test_a_further_rank_costs_far_less_than_its_address(teams, name):
    assert teams[SIZES[0]]["address"] > 680
    assert 0 < for_a_further_rank(teams, name) < (220 if name == "peak" else 180)


@pytest.mark.parametrize("ranks", SIZES)
def test_messages_peers_and_descriptors_grow_with_the_logarithm(teams, ranks):
    counts, rounds = teams[ranks], math.ceil(math.log2(ranks))
    assert rounds <= counts["hops"] <= 5 * rounds
    assert counts["messages"] <= 11 * rounds
    assert max(counts["connections"], counts["remote_peers"]) <= 3 * rounds
    assert counts["descriptors"] < 4


def test_ten_thousand_ranks_would_take_under_32_mib_each(teams):
    further = (10_000 - SIZES[-1]) * for_a_further_rank(teams, "peak")
    assert teams[SIZES[-1]]["peak"] + further < 32 << 20


@pytest.mark.parametrize("ranks", SIZES)
def test_a_unique_ids_root_passes_on_one_address_a_rank_with_300_descriptors(ranks):
    if not (PROGRAMS / "count_root").exists():
        pytest.skip("built without libtutti_nccl")
    counts = count("count_root", ranks)
    assert counts["visits"] >= ranks
    assert counts["bytes"] <= 1300 * counts["visits"] + 900 * ranks
