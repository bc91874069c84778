"""All 16 collectives through mpirun, on machines that are network namespaces."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TUTTI_BUILD", ROOT / "build")).resolve()
OMPI = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tutti/ompi"
RIG, LIBRARY = ROOT / "scripts/rig", BUILD / "lib/libucc.so.1"
NETWORK = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm,tcp", "-x", "UCX_TLS=tcp,self"]
LAYOUTS = {"2x2": True, "3+1": True, "4x1": False}  # Whether a machine has several ranks.


def run(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=150)


def on_rig(layout, *command):
    if not (OMPI / "bin/mpirun").exists():
        pytest.skip("Open MPI is not installed")
    if (probe := run(RIG, "2x1", "true")).returncode:
        pytest.skip(f"no rig of namespaces can be made here: {probe.stderr.strip()}")
    result = run(RIG, layout, *command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_14_collectives_of_mpi(layout):
    assert "PASS: 4 ranks" in on_rig(layout, ROOT / "test/mpi/run", OMPI, LIBRARY, 4, *NETWORK)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fanin_and_fanout_which_mpi_lacks(layout):
    mpirun = [OMPI / "bin/mpirun", *NETWORK, "-x", f"LD_PRELOAD={LIBRARY}"]
    perftest = ["-x", "UCC_COLL_TRACE=info", BUILD / "bin/ucc_perftest", "-n", 4, "-w", 0, "-S", 1]
    for collective in ("fanin", "fanout"):
        text = on_rig(layout, *mpirun, *perftest, "-c", collective)
        for rank in range(4):
            assert text.count(f"rank {rank} of 4: {collective}") >= 4
        assert (", hierarchy: Success" in text) == LAYOUTS[layout]  # Its barriers' way.


def test_the_check_of_a_site_reports_each_collective():
    check = [ROOT / "scripts/check-cluster", "--host-only"]
    mpirun = [OMPI / "bin/mpirun", *NETWORK, "-x", f"LD_PRELOAD={LIBRARY}"]
    text = on_rig("2x1", "env", "MIB=1", f"PATH={BUILD}/bin:{os.environ['PATH']}", *check, *mpirun)
    assert "machines: TCP, 1 x 10 Gbit/s" in text and "ok: 2 ranks" in text
    assert len(re.findall(r"host +[\d.]+ +[\d.]+  tl/ucp\n", text)) == 5
