"""Our NCCL library serves a program however that finds NCCL, and hides nobody else's."""

from pathlib import Path

import pytest

OURS = "22809"
# It stands for NVIDIA's library, which pip's PyTorch finds through an RPATH.
OTHER = "int ncclGetVersion(int *version) { *version = 1; return 0; }\n"
PROGRAM = """
#include <dlfcn.h>
#include <stdio.h>
int ncclGetVersion(int *) __attribute__((weak));
int main(int argc, char **argv)
{
    int version, (*get)(int *) = ncclGetVersion;
    if (argc > 1)
        get = dlsym(dlopen(argv[1], RTLD_NOW), "ncclGetVersion");
    get(&version);
    printf("%d", version);
}
"""


@pytest.fixture
def programs(tree):
    if not (tree.prefix / "lib/libtutti_nccl.so").exists():
        pytest.skip("built without libtutti_nccl")
    (tree.work / "other.c").write_text(OTHER)
    (tree.work / "main.c").write_text(PROGRAM)
    (tree.work / "libnccl.so").symlink_to("libnccl.so.2")
    search = ["-L.", "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN"]
    tree.run("gcc", "-shared", "other.c", "-Wl,-soname,libnccl.so.2", "-o", "libnccl.so.2")
    tree.run("gcc", "-shared", "-x", "c", "/dev/null", *search, "-lnccl", "-o", "module.so")
    tree.run("gcc", "main.c", *search, "-lnccl", "-o", "linked")
    tree.run("gcc", "main.c", *search, "-o", "opens")
    return tree


@pytest.mark.parametrize("library", ["tutti/libnccl.so.2", "libtutti_nccl.so"])
@pytest.mark.parametrize(
    "command", ["./linked", "./opens libnccl.so.2", "./opens libnccl.so", "./opens ./module.so"]
)
def test_the_preload_wins_over_a_programs_own_nccl(programs, library, command):
    assert programs.run(*command.split()).stdout == "1"
    done = programs.run(*command.split(), LD_PRELOAD=programs.prefix / "lib" / library)
    assert (done.stdout, done.stderr) == (OURS, "")


def test_a_program_may_link_it_or_open_its_path(programs):
    lib = programs.prefix / "lib"
    programs.cc("main.c", "-Wl,--no-as-needed", "-ltutti_nccl", "-o", "ours")
    assert programs.run("./ours").stdout == OURS
    for library in "tutti/libnccl.so.2", "libtutti_nccl.so":
        assert programs.run("./opens", lib / library).stdout == OURS


def test_ldconfig_finds_no_nccl_among_the_installed_libraries(programs):
    found = programs.run("/sbin/ldconfig", "-n", "-X", "-v", programs.prefix / "lib").stdout
    assert "libtutti_nccl.so" in found and "libnccl" not in found


def test_it_has_every_symbol_of_nccl(programs):
    """The list is what PyPI's nvidia-nccl-cu13 2.32.7 exports, without the pnccl* aliases."""
    names = Path(__file__).with_name("nccl_2.32_symbols.txt").read_text().split()
    library = programs.prefix / "lib/tutti/libnccl.so.2"
    lines = programs.run("nm", "-D", "--defined-only", library).stdout.splitlines()
    addresses = {name: address for address, _, name in map(str.split, lines)}
    assert len(names) == 97 and all(addresses[name] == addresses[f"p{name}"] for name in names)
