"""ucc_info, ucc_trace, and the man pages."""

import json
import re

import pytest


def test_the_text_shows_what_the_json_holds(tree):
    text = tree.run("ucc_info").stdout
    report = json.loads(tree.run("ucc_info", "--json").stdout)
    for part in report["components"]:
        verdict = "usable" if part["usable"] else f"not usable: {part['reason']}"
        assert f"\n{part['kind']}/{part['name']}: {verdict}\n" in text
        assert all(fact["value"] in text for fact in part["facts"])
    assert f" {report['context']['supported_mem_types']:#x}\n" in text


def test_without_ucx_shared_memory_serves_and_gives_the_mask(tree):
    report = json.loads(tree.run("ucc_info", "--json", "-c", UCC_TLS="shm").stdout)
    assert report["context"] == {"supported_mem_types": 1, "mem_types": ["host"], "service": "shm"}
    assert report["settings"]["UCC_TLS"] == "shm"


@pytest.mark.parametrize(
    "flag, words",
    [
        ("-v", "# UCC version=1.8.0 "),
        ("-b", "Built with:"),
        ("-c", "\nUCC_TLS=all\n"),
        ("-a", "THROTTLE_PROGRESS"),
        ("-f", "# Takes one of fatal, "),
        ("-s", " shm="),
        ("-A", " sra_knomial : "),
        ("-h", "--explain"),
    ],
)
def test_each_flag_of_ucc(tree, flag, words):
    done = tree.run("ucc_info", flag)
    assert words in done.stdout and done.stderr == ""


@pytest.mark.parametrize("tool", ["ucc_info", "ucc_perftest", "ucc_trace"])
def test_the_man_page_has_each_flag_of_the_help(tree, tool):
    flags = re.findall(r"^  (-[-\w]+)", tree.run(tool, "--help").stdout, re.MULTILINE)
    page = (tree.prefix / f"share/man/man1/{tool}.1").read_text()
    assert re.search(rf"^{tool} \\- \w+s .*\n.SH SYNOPSIS$", page, re.MULTILINE)
    assert flags and all(f"P\n\\fB{flag}" in page.replace("\\-", "-") for flag in flags)


def test_tune_takes_every_algorithm_that_is_listed(tree):
    algorithms = json.loads(tree.run("ucc_info", "--json").stdout)["algorithms"]
    assert len(algorithms) == 16 and all(algorithms.values())
    tokens = [f"{name}:@{one['name']}" for name, listed in algorithms.items() for one in listed]
    tree.run("ucc_info", "-c", UCC_TL_SHM_TUNE="#".join(tokens))


def explain(tree, collective, size, ranks, nodes, **settings):
    command = ["ucc_info", "--explain", collective, "--size", size, "--ranks", ranks]
    return json.loads(tree.run(*command, "--nodes", nodes, "--json", **settings).stdout)[
        "candidates"
    ]


@pytest.mark.parametrize("shape", [(0, 2, 1), ("4K", 7, 7), ("1M", 64, 8), ("1T", 2**20, 1000)])
def test_explain_chooses_one_candidate_for_every_collective(tree, shape):
    for collective in json.loads(tree.run("ucc_info", "--json").stdout)["algorithms"]:
        candidates = explain(tree, collective, *shape)
        (chosen,) = (one for one in candidates if one["chosen"])
        assert chosen["same_bits"], collective
        rivals = [one for one in candidates if one["same_bits"] and not one["among_leaders"]]
        assert all(chosen["microseconds"] <= one["microseconds"] for one in rivals), collective


@pytest.mark.parametrize(
    "name, same_bits", [("ring", False), ("knomial/2", False), ("knomial", True), ("direct", True)]
)
def test_explain_says_whether_tune_changes_the_bits(tree, name, same_bits):
    tune = {"UCC_TL_SHM_TUNE": f"allreduce:1K-inf:@{name}"}
    (chosen,) = (one for one in explain(tree, "allreduce", "1M", 6, 1, **tune) if one["chosen"])
    assert (chosen["algorithm"], chosen["same_bits"]) == (name.partition("/")[0], same_bits)
    text = tree.run("ucc_info", "--explain", "allreduce", "--ranks", 6, **tune).stdout
    assert "tl/shm forces this choice" in text and ("does not keep" in text) != same_bits
    assert (
        "forces" not in tree.run("ucc_info", "--explain", "allreduce", "--size", 8, **tune).stdout
    )


def test_explain_names_what_a_real_call_runs(tree):
    if not (tree.prefix / "lib/ucc/libucc_tl_ucp.so").exists():
        pytest.skip("built without UCX")
    for count in (1, 2**18):
        (chosen,) = (one for one in explain(tree, "allreduce", count * 4, 4, 1) if one["chosen"])
        command = ["ucc_perftest", "--ranks", 4, "-b", count, "-e", count, "-n", 1, "-w", 0]
        trace = tree.run(*command, UCC_TLS="ucp", UCX_TLS="sm,self", UCC_COLL_TRACE="info").stderr
        assert f"of {count * 4} bytes, float32 sum: tl/ucp, {chosen['algorithm']}:" in trace


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--explain alreduce", "'alreduce' is no collective"),
        ("--explain bcast --size big", "--size"),
        ("--explain bcast --size 2T", "up to 1 TiB"),
        ("--explain bcast --ranks 4 --nodes 5", "4 ranks cannot fill 5 machines"),
        ("--ranks 4", "go with --explain"),
        ("--explain bcast --gbits fast", "'fast' is not a whole number"),
        ("allreduce", "is no option"),
        ("-x", "Usage"),
    ],
)
def test_ucc_info_names_a_bad_argument(tree, arguments, cause):
    done = tree.run("ucc_info", *arguments.split(), check=False)
    assert done.returncode != 0 and cause in done.stderr and done.stdout == ""


def write_traces(tree, late):
    """Three ranks with one pid on hosts whose clocks differ. late(call) enters 900 us late."""
    for rank, skew in enumerate([0, 5e6, -7e6]):
        lines = []
        for call in range(1, 31):
            delay = 900 * (late(call) == rank)
            args = {"team": "a", "rank": rank, "host": f"h{rank}", "call": call}
            event = {"name": "allreduce", "ph": "X", "pid": 7, "args": args}
            lines.append(json.dumps(event | {"ts": skew + call * 1e3 + delay, "dur": 950 - delay}))
        (tree.work / f"t.{rank}").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    return ["t.0", "t.1", "t.2"]


def test_the_straggler_is_found_across_skewed_clocks_and_a_cut_file(tree):
    files = write_traces(tree, lambda call: 2)
    (tree.work / "t.1").write_text((tree.work / "t.1").read_text()[:-40])
    summary = tree.run("ucc_trace", *files, "-o", "merged").stdout
    assert "The straggler is rank 2 (h2, pid 7): it caused 100%" in summary
    assert "27.000  rank 2" in summary
    calls = [
        event for event in json.loads((tree.work / "merged").read_text()) if event["ph"] == "X"
    ]
    assert len(calls) == 89 and len({event["pid"] for event in calls}) == 3
    assert {event["ts"] + event["dur"] for event in calls if event["args"]["call"] == 1} == {950}


def test_ranks_that_are_late_in_turn_are_no_stragglers(tree):
    files = write_traces(tree, lambda call: call % 3)
    assert "No rank stands out" in tree.run("ucc_trace", *files).stdout


def test_the_straggler_of_a_real_run_is_found(tree):
    source = (tree.source / "examples/allreduce/allreduce.c").read_text()
    post = "check(ucc_collective_post(request));"
    (tree.work / "late.c").write_text(source.replace(post, f"sleep(rank == 2); {post}"))
    tree.cc("late.c", "-o", "late")
    tree.run("./late", UCC_TRACE_FILE="t")
    assert "The straggler is rank 2 " in tree.run("ucc_trace", *tree.work.glob("t.*")).stdout
    calls = [json.loads(path.read_text())[0]["args"] for path in tree.work.glob("t.*")]
    waits = [call for call in calls if call["rank"] != 2]
    assert all(call["waited_for"] == 2 and call["waited_us"] > 1e5 for call in waits), waits
    assert waits and all(call["bytes"] and call["tl"] == "shm" for call in waits)


@pytest.mark.parametrize(
    "files, cause",
    [("t.0", "no call is in two"), ("t.0 t.9", "No such file"), ("t.0 junk", "junk:1 is not")],
)
def test_ucc_trace_names_a_bad_input(tree, files, cause):
    write_traces(tree, lambda call: 0)
    (tree.work / "junk").write_text("[1, 2]")
    done = tree.run("ucc_trace", *files.split(), check=False)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1
