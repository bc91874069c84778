"""PyTorch's flight recorder shows our calls, and its analyser reads them."""

import json
import os
import pickle
import sys

import torch
import torch.distributed as dist
from ranks import on_ranks
from test_package import run


@on_ranks(2)
def test_a_dump_has_each_call_with_its_shapes_and_its_state(rank, size):
    c10d = torch._C._distributed_c10d
    pair = dist.new_group(group_desc="pair")
    dist.all_reduce(torch.ones(3, 2))
    dist.all_gather([torch.zeros(4).long() for _ in range(size)], torch.ones(4).long(), group=pair)
    work = dist.irecv(torch.zeros(5), 1 - rank)

    dump = pickle.loads(c10d._dump_fr_trace())
    keys = "profiling_name", "input_sizes", "output_sizes", "output_dtypes", "state"
    assert [[entry[key] for key in keys] for entry in dump["entries"]] == [
        ["gloo:all_reduce", [[3, 2]], [[3, 2]], ["Float"], "completed"],
        ["gloo:all_gather", [[4]], [[2, 4]], ["Long"], "completed"],
        [f"gloo:recv {rank}<-{1 - rank}", [[5]], [[5]], ["Float"], "scheduled"],
    ]
    assert dump["pg_config"][pair.group_name] == {
        "name": pair.group_name,
        "desc": "pair",
        "ranks": "[0, 1]",
    }
    [active] = json.loads(c10d._dump_fr_trace_json(onlyActive=True))["entries"]
    assert (active["collective_seq_id"], active["p2p_seq_id"]) == (1, 1)

    dist.barrier()
    dist.send(torch.ones(5), 1 - rank)
    work.wait()
    for _ in range(2000):
        dist.all_reduce(torch.ones(1))
    entries = pickle.loads(c10d._dump_fr_trace())["entries"]
    assert [entry["collective_seq_id"] for entry in entries] == [*range(3, 2003)]


DISAGREE = """
import os, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("tutti", store=dist.FileStore("store"), rank=rank, world_size=2)
dist.all_gather([torch.zeros(3), torch.zeros(3)], torch.ones(3))
dist.reduce_scatter(torch.zeros(3), [torch.ones(3), torch.ones(3)])
dist.broadcast(torch.ones(2), 1)
dist.barrier()
dist.all_reduce(torch.ones(9 + rank))
"""


def test_the_analyser_finds_the_call_that_failed_in_the_dumps_of_the_exit(tmp_path):
    (tmp_path / "disagree.py").write_text(DISAGREE)
    (tmp_path / "dumps").mkdir()
    ranks = "for r in 0 1; do RANK=$r python disagree.py & done; wait"
    run(ranks, tmp_path, TORCH_FR_DUMP_TEMP_FILE="dumps/rank_")
    assert sorted(os.listdir(tmp_path / "dumps")) == ["rank_0", "rank_1"]
    done = run(f"{sys.executable} -m torch.distributed.flight_recorder.fr_trace dumps", tmp_path)
    said = done.stdout + done.stderr
    assert done.returncode == 0 and said.count("has errors") == 1, said
    assert "Collective sequence number: 5" in said and "SIZE_OR_SYNTAX_MISMATCH" in said
