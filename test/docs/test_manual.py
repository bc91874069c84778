"""Runs the examples of the README and of docs/, and checks the pages' links and settings.

A fenced block's label says what is done with it:

    sh       runs in a scratch checkout, in which install/ and $PREFIX are the installed tree
    console  its lines that start with "$ " run so
    c        is pasted into examples/allreduce, where `context` and `team` exist, and that runs
    ini      is read as a ucc.conf
    text     is no example

After the label, skip="REASON" leaves the block out, and expect="WORDS" must be in its output.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
# So that Open MPI runs as root, on few cores, and within this machine.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_CC": "gcc",
    "OSHMEM_CC": "gcc",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_mpi_yield_when_idle": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "UCX_TLS": "sm,self",
}


def examples():
    for page in PAGES:
        text = page.read_text()
        # test/torch runs that page's, in a Python that has PyTorch.
        for block in FENCE.finditer(text) if page.name != "pytorch.md" else []:
            label, *words = shlex.split(block[1]) or [""]
            options = dict(word.split("=", 1) for word in words)
            line = text.count("\n", 0, block.start()) + 1
            reason = options.get("skip")
            marks = [pytest.mark.skip(reason=f"the page says: {reason}")] if reason else []
            if label != "text":
                name = f"{page.name}:{line}"
                yield pytest.param(label, block[2], options.get("expect", ""), id=name, marks=marks)


def run_shell(tree, request, script):
    shutil.copytree(ROOT / "examples", tree.work / "examples")
    (tree.work / "docs").mkdir()
    links = {name: ROOT / name for name in ("bench", "scripts", "test")}
    build = request.getfixturevalue("build")
    for name, target in (links | {"install": tree.prefix, "build": build}).items():
        (tree.work / name).symlink_to(target)
    variables = {"PREFIX": tree.prefix}
    if "nvcc" in script and not (tree.prefix / "lib/libtutti_nccl.so").exists():
        pytest.skip("built without libtutti_nccl")
    if re.search(r"\b(mpi|osh)run\b|\./program", script):
        mpi = request.getfixturevalue("ucc")
        variables |= OPEN_MPI | {"PATH": f"{tree.prefix}/bin:{mpi}/bin:{os.environ['PATH']}"}
        if "./program" in script:
            tree.run("mpicc", "examples/mpi/allreduce.c", "-o", "program", **variables)
    return tree.run("bash", "-e", "-o", "pipefail", "-c", script, **variables)


def run_c(tree, code):
    """What comes up to the last lone "}" is pasted before the functions."""
    outside, brace, inside = code.rpartition("\n}\n\n")
    headers = "#include <stdbool.h>\n#include <ucc/api/tutti_ext.h>\n"
    host = (ROOT / "examples/allreduce/allreduce.c").read_text()
    start, end = host.index("    int32_t         mine"), host.index("    check(ucc_context_destroy")
    (tree.work / "example.c").write_text(
        headers + outside + brace + host[:start] + "{\n" + inside + "}\n" + host[end:]
    )
    tree.cc("example.c", "-Wno-unused-variable", "-o", "example")
    return tree.run("./example")


@pytest.mark.parametrize("label, code, expected", list(examples()))
def test_the_example_runs(tree, request, label, code, expected):
    if label == "sh":
        done = run_shell(tree, request, code)
    elif label == "console":
        done = run_shell(tree, request, "\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE)))
    elif label == "c":
        done = run_c(tree, code)
    else:
        assert label == "ini", "the block needs one of the labels that this file lists"
        (tree.work / "ucc.conf").write_text(code)
        done = tree.run("ucc_info", "-c")
    assert not re.search("tutti (error|warning)", done.stderr), done.stderr
    assert expected in done.stdout + done.stderr


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_each_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_settings_page_is_current(tree):
    tree.run(ROOT / "scripts/settings-page", tree.prefix / "bin/ucc_info", "settings.md")
    made, kept = (
        (folder / "settings.md").read_text().split("\n## ") for folder in (tree.work, ROOT / "docs")
    )
    # This build may lack a component.
    assert len(made) > 4 and [part for part in kept if part in made] == made, (
        "run scripts/settings-page"
    )
