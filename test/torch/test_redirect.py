"""The package's `tutti`, on a script that knows nothing of Tutti."""

import importlib.util
import re
from pathlib import Path

from test_package import run

SCRIPT = """
import datetime, os, torch, torch.distributed as dist
child = os.fork()
os.environ["RANK"] = "0" if child else "1"
dist.init_process_group("gloo", store=dist.FileStore("store"), rank=int(not child), world_size=2)
groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="cpu:gloo,cuda:nccl")]
assert [dist.get_backend(group) for group in groups] == ["gloo", "gloo", "cpu:gloo,cuda:nccl"]
for group in groups:
    dist.all_reduce(tensor := torch.ones(3), group=group)
    assert tensor.sum() == 6
dist.new_group([1], backend="nccl")
dist.distributed_c10d._set_pg_timeout(timeout := datetime.timedelta(seconds=77))
assert groups[0]._get_backend(torch.device("cpu")).options._timeout == timeout
dist.monitored_barrier()
dist.destroy_process_group()
assert not child or os.wait()[1] == 0
"""


def test_groups_of_gloo_and_nccl_run_on_tutti_under_their_own_names(tmp_path):
    spec = importlib.util.find_spec("tutti_torch")
    assert spec and spec.origin
    target = Path(spec.origin).parents[1] / "bin"  # Where pip's --target puts commands.
    tutti = target / "tutti" if target.exists() else "tutti"
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run(f"{tutti} --summary python script.py", tmp_path, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^tutti:   allreduce +(\d+) calls", done.stderr, re.MULTILINE) == ["3"]
    assert "nothing was served" not in done.stderr
