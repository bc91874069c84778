"""Hosts' and groups' names stay text in traces, and in what ucc_trace prints."""

import json
import os
import subprocess

import pytest

# Runs a command under a host name that is given in hexadecimal, in a UTS namespace of its own.
RENAME = (
    "import os, socket, sys; socket.sethostname(bytes.fromhex(sys.argv[1])); "
    "os.execv(sys.argv[2], sys.argv[2:])"
)


def trace(tree, *wrapper, naming=""):
    source = (tree.source / "examples/allreduce/allreduce.c").read_text()
    post = "check(ucc_collective_post(request));"
    late = source.replace(post, f"{naming} usleep(300000 * (rank == 2)); {post}")
    (tree.work / "late.c").write_text(f"#include <ucc/api/tutti_ext.h>\n{late}")
    tree.cc("late.c", "-o", "late")
    tree.run(*wrapper, "./late", UCC_TRACE_FILE="t")
    return sorted(tree.work.glob("t.*"))


@pytest.mark.parametrize(
    "name, stored, shown",
    [
        (b"n\xe6ud-\xff", "næud-ÿ", "næud-ÿ"),
        ("nœud\u2028".encode(), "nœud\u2028", r"nœud\u2028"),
        (b'a\x1b[2J\n"\x9b\x85', 'a\x1b[2J\n"\x9b\x85', r'a\x1b[2J\n"\x9b\x85'),
    ],
    ids=["latin-1", "utf-8", "escapes"],
)
def test_any_host_name_gives_a_whole_trace(tree, name, stored, shown):
    if os.geteuid() or subprocess.run(["unshare", "--uts", "true"]).returncode:
        pytest.skip("making a UTS namespace takes root")
    files = trace(tree, "unshare", "--uts", "python3", "-c", RENAME, name.hex())
    assert [json.loads(path.read_text())[0]["args"]["host"] for path in files] == [stored] * 4
    for encoding in "utf-8", "ascii":
        host = shown.encode(encoding, "backslashreplace").decode()
        summary = tree.run("ucc_trace", *files, PYTHONIOENCODING=encoding).stdout
        assert f"The straggler is rank 2 ({host}, pid " in summary
        assert summary.replace("\n", "").isprintable()


def test_a_named_team_gives_the_jobs_ranks(tree):
    files = trace(tree, naming=r'tutti_team_set_name(team, "caf\351", (uint32_t[]){8, 9, 10, 11});')
    assert {json.loads(path.read_text())[0]["args"]["group"] for path in files} == {"café"}
    assert "The straggler is rank 10 " in tree.run("ucc_trace", *files).stdout


def test_a_file_without_calls_is_named(tree):
    files = trace(tree)
    (tree.work / "empty\x1b").write_text("[]\n")
    assert r"empty\x1b holds no call" in tree.run("ucc_trace", *files, "empty\x1b").stdout
