"""`tutti`, and programs of ours on it under Debian's and conda-forge's MPIs.

TUTTI_TEST_ROUNDS and TUTTI_TEST_SEED set the length and the seed of the random collectives.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"
RANDOM = [os.environ.get("TUTTI_TEST_ROUNDS", 400), os.environ.get("TUTTI_TEST_SEED", 1)]
NOTHING = "tutti: nothing was served: "
# So that each MPI runs as root, on few cores, and within this machine.
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_CC": "gcc",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_mpi_yield_when_idle": 1,
    "MPICH_CC": "gcc",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": 1,
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": 0,
    "UCX_TLS": "sm,self",
}
HYDRA = "-launcher fork -hosts 127.0.0.1"


@dataclass(frozen=True)
class Mpi:
    prefix: Path
    cc: str
    launcher: str

    def build(self, tree, source, *flags, compiler=None):
        flags = (*flags, f"-Wl,-rpath,{self.prefix}/lib")
        wrapper = self.prefix / "bin" / (compiler or self.cc)
        tree.run(wrapper, HERE / source, *flags, "-o", "program", **SETTINGS)

    def run(self, tree, ranks, *command, check=True, **variables):
        name, *options = self.launcher.split()
        launcher = [self.prefix / "bin" / name, *options, "-n", ranks]
        return tree.run(*launcher, *command, check=check, **SETTINGS | variables)


MPIS = {
    "Open MPI 5": Mpi(CACHE / "ompi", "mpicc", "mpirun --oversubscribe --mca btl self,sm"),
    "Debian's Open MPI": Mpi(
        Path("/usr"),
        "mpicc.openmpi",
        "mpirun.openmpi --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo",
    ),
    "MPICH 5": Mpi(CACHE / "mpich", "mpicc", f"mpiexec {HYDRA}"),
    "Debian's MPICH": Mpi(Path("/usr"), "mpicc.mpich", f"mpiexec.mpich {HYDRA}"),
    "MPI 5's ABI": Mpi(CACHE / "mpich", "mpicc_abi", f"mpiexec {HYDRA}"),
}


def installed(name):
    if not (MPIS[name].prefix / "bin" / MPIS[name].cc).exists():
        from_debian = name.startswith("Debian")
        pytest.skip(f"{name} is missing" if from_debian else "MPICH or Open MPI is not installed")
    return MPIS[name]


@pytest.fixture
def mpi(request, tree, build):
    """conda-forge's MPICH is not on PATH, so configure has not seen the only mpi.h of that ABI."""
    chosen = installed(request.param)
    layer = "lib/tutti/libtutti_mpi_mpi5.so"
    if chosen.cc == "mpicc_abi" and not (tree.prefix / layer).exists():
        flags = f"MPI5_CFLAGS=-DMPI_ABI -isystem {chosen.prefix}/include"
        subprocess.run(["make", "-s", "-C", build, layer, flags, "CFLAGS=-O0"], check=True)
        shutil.copy(build / layer, tree.prefix / layer)
    return chosen


def under(*names):
    return pytest.mark.parametrize("mpi", names or MPIS, indirect=True)


def summary(text):
    """The calls of each collective, under each reason. That of those served is empty."""
    calls: dict[str, dict[str, int]] = {}
    for part in text.split("tutti: left to the MPI, since "):
        rows = re.findall(r"^tutti:   (\w+) +(\d+) calls +[\d.]+ s", part, re.MULTILINE)
        calls[part.partition(":")[0] if calls else ""] = {name: int(n) for name, n in rows}
    return calls


REFERENCE: list[str] = []


@pytest.fixture
def reference(tree):
    """What Open MPI's own collectives give on three ranks."""
    if not REFERENCE:
        own = installed("Open MPI 5")
        own.build(tree, "results.c")
        REFERENCE.extend(own.run(tree, 3, "./program", *RANDOM).stdout.splitlines())
        assert len(REFERENCE) == int(RANDOM[0])
    return REFERENCE


@under("Debian's Open MPI", "MPICH 5", "MPI 5's ABI")
def test_random_collectives_give_what_the_mpi_gives(tree, reference, mpi):
    mpi.build(tree, "results.c")
    done = mpi.run(tree, 3, "tutti", "--summary", "./program", *RANDOM)
    assert done.stdout.splitlines() == reference
    calls = summary(done.stderr)
    assert len(calls.pop("")) == 17, done.stderr
    assert all("a request's scan" in reason for reason in calls), done.stderr


@under("Open MPI 5")
def test_they_do_so_across_machines_and_in_silence(tree, reference, mpi):
    mpi.build(tree, "results.c")
    command = [mpi.prefix / "bin/mpirun", tree.prefix / "bin/tutti", "./program", *RANDOM]
    done = tree.run(tree.source / "scripts/rig", "2+1", *command, OMPI_MCA_pml="ob1")
    assert done.stdout.splitlines() == reference and "tutti" not in done.stderr


@under()
def test_mpis_promises_hold(tree, mpi):
    mpi.build(tree, "promises.c", "-D_GNU_SOURCE", "-pthread")
    done = mpi.run(tree, 2, "tutti", "--summary", "./program")
    promised = re.findall(r"^    PROMISE\((\w+)\)", (HERE / "promises.c").read_text(), re.MULTILINE)
    assert done.stdout.split() == promised
    calls = summary(done.stderr)
    served = calls.pop("")
    assert served["allreduce"] > 160 and served["allgatherv"] >= 36
    assert sorted(sum(rows.values()) for rows in calls.values()) == [2, 2, 2, 4, 4], done.stderr


@pytest.mark.parametrize(
    "mpi, binding",
    [("Debian's Open MPI", "HEADER"), ("Debian's Open MPI", "MODULE"), ("Debian's MPICH", "F08")],
    indirect=["mpi"],
)
def test_fortran_is_served(tree, mpi, binding):
    compiler = mpi.cc.replace("mpicc", "mpifort")
    mpi.build(tree, "fortran.F90", f"-D{binding}", "-fallow-argument-mismatch", compiler=compiler)
    done = mpi.run(tree, 2, "tutti", "--summary", "./program")
    assert done.stdout == "right\n"
    assert summary(done.stderr) == {"": {"barrier": 2, "allreduce": 4, "scan": 2}}


LOADER = """
#include <dlfcn.h>
int main(int argc, char **argv)
{
    return ((int (*)(int, char **))dlsym(dlopen("./program", RTLD_NOW), "main"))(argc, argv);
}
"""
TOOL = """
#include <mpi.h>
#include <stdio.h>
int MPI_Allreduce(const void *in, void *out, int n, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
    puts("seen by the tool");
    return PMPI_Allreduce(in, out, n, type, op, comm);
}
"""
EXAMPLE = "../../examples/mpi/allreduce.c"


@under("MPICH 5")
def test_an_mpi_that_a_plugin_loads_is_served_and_so_is_a_profiling_tool(tree, mpi):
    (tree.work / "loader.c").write_text(LOADER)
    tree.run("gcc", "loader.c", "-o", "loader")
    mpi.build(tree, EXAMPLE, "-shared", "-fPIC")
    assert summary(mpi.run(tree, 2, "tutti", "-s", "./loader").stderr) == {"": {"allreduce": 2}}

    (tree.work / "tool.c").write_text(TOOL)
    mpi.build(tree, tree.work / "tool.c", "-shared", "-fPIC")
    (tree.work / "program").rename(tree.work / "tool.so")
    mpi.build(tree, EXAMPLE, tree.work / "tool.so")
    done = mpi.run(tree, 2, "tutti", "-s", "./program")
    assert done.stdout.count("seen by the tool") == 2
    assert summary(done.stderr) == {"": {"allreduce": 2}}


@under("MPICH 5")
def test_where_nothing_can_be_served_the_mpi_runs_it_all_and_one_line_says_why(tree, mpi):
    def reason(ranks, *command, **variables):
        done = mpi.run(tree, ranks, *command, "./program", **variables)
        assert done.stdout.count(f"the sum is {ranks * (ranks + 1) // 2}") == ranks
        [line] = re.findall(f"{NOTHING}(.*)", done.stderr)
        return line

    mpi.build(tree, EXAMPLE)
    assert reason(1, "tutti") == "the communicator has one rank"
    for odd in "UCC_TLS=self", "UCC_LATE_WARNING=soon":
        on_rank_1 = f'[ $PMI_RANK = 0 ] || export {odd}; exec tutti "$0"'
        assert "no team could be made" in reason(2, "sh", "-c", on_rank_1)
    runtime = tree.work / "libamdhip64.so"
    tree.run("gcc", "-shared", "-x", "c", "/dev/null", "-o", runtime)
    assert "GPU memory" in reason(2, "tutti", LD_PRELOAD=runtime)
    assert not mpi.run(tree, 2, "tutti", "--host-only", "./program", LD_PRELOAD=runtime).stderr
    bare = tree.work / "bare"
    shutil.copytree(tree.prefix, bare, ignore=shutil.ignore_patterns("*_mpi_*", "*cuda*"))
    assert "build Tutti with this MPI's mpicc" in reason(2, bare / "bin/tutti")


@under("Debian's MPICH")
def test_cuda_buffers_are_served_under_an_mpi_that_takes_none(tree, build, mpi):
    """On the driver's double, whose addresses fault on the CPU. TUTTI_TEST_GPU=1 takes the GPU."""
    double, nvcc = build / "test/gtest/cuda", shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not (double / "libcuda.so.1").exists():
        pytest.skip("the CUDA driver's double is not built")
    path = [] if os.environ.get("TUTTI_TEST_GPU") else [f"-Wl,-rpath,{double}"]
    headers = Path(nvcc).resolve().parents[1] / "include"
    mpi.build(tree, "gpu.c", f"-I{headers}", double / "libcuda.so.1", *path)
    done = mpi.run(tree, 3, "tutti", "--summary", "./program")
    assert done.stdout == "21 results are right\n"
    assert "served 63 of the 63" in done.stderr


def test_the_launcher_becomes_its_command(tree):
    script = 'printf "%s|" "$LD_PRELOAD" "$@"; exit 7'
    done = tree.run(
        "tutti", "bash", "-c", script, "-", "a b", "--summary", check=False, LD_PRELOAD="libm.so.6"
    )
    assert (done.returncode, done.stderr) == (7, "")
    assert re.fullmatch(r"libm.so.6:.*libtutti_preload.*\|a b\|--summary\|", done.stdout)


def test_one_line_says_that_nothing_was_served_unless_a_descendant_has_used_tutti(tree):
    done = tree.run("tutti", "bash", "-c", "/bin/true; /bin/true; true")
    assert done.stderr.startswith(NOTHING) and done.stderr.count("\n") == 1
    tree.cc(tree.source / "examples/allreduce/allreduce.c", "-o", "allreduce")
    assert tree.run("tutti", "bash", "-c", "./allreduce; true").stderr == ""
    assert summary(tree.run("tutti", "-s", "./allreduce").stderr) == {"": {"allreduce": 1}}


@pytest.mark.parametrize(
    "words, status, message",
    [
        ("", 125, "needs a command"),
        ("--sumary true", 125, "unrecognized option"),
        ("/usr/bin/mpirun.openmpi -n 2 ./program", 125, "goes after mpirun.openmpi"),
        ("./nowhere", 127, "./nowhere: No such file"),
        ("/etc/passwd", 126, "Permission denied"),
    ],
)
def test_a_bad_command_gets_one_line(tree, words, status, message):
    done = tree.run("tutti", *words.split(), check=False)
    assert done.returncode == status
    assert re.fullmatch(f"tutti: .*{message}.*\n", done.stderr)
