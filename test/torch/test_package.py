"""The installed package, as a user meets it: under torchrun, and beside other libraries."""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import BUILD, ROOT, needs_double, needs_gpu

MANUAL = (ROOT / "docs/pytorch.md").read_text()
UCC = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti/ompi/lib/libucc.so.1"
)


def run(command, cwd, **variables):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    return subprocess.run(
        command, shell=True, cwd=cwd, env=env, capture_output=True, text=True, timeout=200
    )


def test_the_manuals_examples(tmp_path):
    [program] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "hello.py").write_text(program)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    sessions = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", MANUAL, re.MULTILINE)
    assert len(sessions) == 2
    for command, shown in sessions:
        done = run(command, tmp_path, OMP_NUM_THREADS="1")
        assert done.returncode == 0 and "tutti" not in done.stderr.replace(str(tmp_path), "")
        rounded = [re.sub(r"(\.\d)\d+", r"\1", text) for text in (done.stdout, shown)]
        assert rounded[0] == rounded[1]


ONE_RANK = """
import torch, torch.distributed as dist
dist.init_process_group("tutti", store=dist.HashStore(), rank=0, world_size=1)
dist.all_gather([output := torch.zeros(3)], torch.ones(3))
assert output.sum() == 3
work = dist.all_reduce(output, async_op=True)
"""


@pytest.mark.skipif(not UCC.exists(), reason="conda-forge's UCC is not installed")
def test_it_binds_to_no_other_libucc_and_exits_cleanly_with_a_group_open(tmp_path):
    (tmp_path / "one.py").write_text(ONE_RANK)
    preload = f"{UCC} {BUILD / 'lib/libucc.so.1'}"
    done = run(f"LD_PRELOAD='{preload}' python one.py", tmp_path, UCC_SUMMARY="y")
    assert done.returncode == 0 and "tl/self served 2," in done.stderr, done.stderr

    spec = importlib.util.find_spec("tutti_torch")
    assert spec and spec.origin
    for binary in Path(spec.origin).parent.rglob("*.so"):
        names = run(f"nm -D {binary}; readelf -d {binary}", tmp_path).stdout
        public = r" ucc_\w+| tutti_(?!torch_|plugin$|mpi_attach$)\w+|libucc"
        assert not re.findall(public, names, re.MULTILINE)


TWO_RANKS = """
import os, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("tutti")
dist.all_reduce(tensor := torch.ones(9))
time.sleep(0.7 * rank)  # Rank 0 and its store go first.
dist.broadcast(tensor.mul_(1 - rank), 0)
assert tensor.sum() == 18
"""


def test_ranks_may_exit_without_destroying_their_group(tmp_path):
    (tmp_path / "two.py").write_text(TWO_RANKS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    command = "RANK=0 python two.py & RANK=1 python two.py; second=$?; wait $! && exit $second"
    done = run(command, tmp_path, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert (done.returncode, done.stderr) == (0, "")


LATE_FAILURE = """
import os, datetime, torch, torch.distributed as dist
import ranks
rank = int(os.environ["RANK"])
device = ranks.open_device("double", rank)
dist.init_process_group("tutti", store=dist.FileStore("store"), rank=rank, world_size=2)
dist.irecv(torch.zeros(1), 1 - rank).get_future()
dist.all_reduce(tensor := ranks.place(torch.ones(9), device))
dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
ranks.double().hold_stream()
dist.all_reduce(tensor)
print("went on")
"""


@needs_double
def test_a_late_failure_that_nobody_has_seen_fails_the_process(tmp_path):
    (tmp_path / "late.py").write_text(LATE_FAILURE)
    command = "for r in 0 1; do (RANK=$r python late.py; echo status $?) & done; wait"
    done = run(command, tmp_path, PYTHONPATH=f"{ROOT}/test/torch:{os.getenv('PYTHONPATH', '')}")
    assert [done.stdout.count(text) for text in ("went on", "status 1")] == [2, 2], done
    assert done.stderr.count("after its wait had returned") == 2


# Two machines with a second network. It prints the bytes that machine 0 has sent on each.
TWO_NETWORKS = """
ip link add ib0 type veth peer name far netns $(on m1 'sleep 5 >/dev/null & echo $!')
ip address add 198.51.100.1/24 dev ib0; ip link set ib0 up
on m1 'ip link set far name ib0; ip address add 198.51.100.2/24 dev ib0; ip link set ib0 up'
until ip link show ib0 | grep -q 'state UP'; do sleep 0.02; done
on m1 "cd $PWD; RANK=1 python sum.py" & RANK=0 python sum.py && wait $! || exit
cat /sys/class/net/{eth0,ib0}/statistics/tx_bytes
"""
SUM_ON_EACH_NETWORK = """
import os, torch, torch.distributed as dist
for turn, (interface, mebibytes) in enumerate([("eth0", 1), (" ib, ib0\\r", 8)]):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    store = dist.FileStore(f"store{turn}")
    dist.init_process_group("tutti", store=store, rank=int(os.environ["RANK"]), world_size=2)
    dist.all_reduce(torch.ones(mebibytes << 18))
    dist.destroy_process_group()
"""


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="making machines takes root and iproute2"
)
def test_gloos_variable_steers_the_data(tmp_path):
    (tmp_path / "sum.py").write_text(SUM_ON_EACH_NETWORK)
    (tmp_path / "job").write_text(TWO_NETWORKS)
    done = run(f"{ROOT}/scripts/rig 2x1 bash job", tmp_path)
    assert done.returncode == 0, done.stderr
    assert [int(sent) >> 20 for sent in done.stdout.split()] == [1, 8]


NO_WAIT = """
import torch, torch.distributed as dist
dist.init_process_group("tutti")
dist.all_reduce(tensor := torch.ones(9, device="cuda"))
torch.cuda._sleep(4_000_000_000 * dist.get_rank())
dist.all_reduce(tensor)
assert dist.get_rank() == 0 or not torch.cuda.current_stream().query() and tensor.sum() == 36
"""
TORCHRUN = "python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
OUR_NCCL = {"LD_PRELOAD": str(BUILD / "lib/tutti/libnccl.so.2"), "NCCL_SOCKET_IFNAME": "lo"}


@needs_gpu
def test_a_rank_may_exit_before_the_gpu_has_run_its_call(tmp_path):
    (tmp_path / "two.py").write_text(NO_WAIT)
    done = run(f"{TORCHRUN} two.py", tmp_path)
    assert done.returncode == 0, done.stderr


@needs_gpu
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_pytorchs_nccl_backend_trains_on_our_library(tmp_path, parallel):
    command = f"{TORCHRUN} {ROOT}/examples/pytorch/train.py --device cuda --parallel {parallel}"
    losses = {}
    for backend in "nccl", "gloo":
        done = run(f"{command} --steps 10 --backend {backend}", tmp_path, **OUR_NCCL)
        assert done.returncode == 0, done.stderr
        losses[backend] = [*map(float, re.findall(r"loss (.*)", done.stdout))]
    assert len(losses["nccl"]) == 10 and losses["nccl"] == pytest.approx(losses["gloo"], rel=1e-5)


MESH = """
import ctypes, torch, torch.distributed as dist
torch.cuda.set_device(device := torch.device("cuda", 0))
dist.init_process_group("nccl", device_id=device)
rank, mesh = dist.get_rank(), dist.device_mesh.init_device_mesh("cuda", (2, 1))
dist.all_reduce(tensor := torch.full([1 << 20], rank + 1.0, device=device), group=mesh.get_group(0))
(dist.recv if rank else dist.send)(tensor.mul_(1 - rank), 1 - rank)
ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
assert tensor.eq(3).all() and version.value == 22809
dist.destroy_process_group()
"""


@needs_gpu
@pytest.mark.parametrize("library", ["tutti/libnccl.so.2", "libtutti_nccl.so"])
def test_pytorch_and_dlopen_both_get_our_nccl(tmp_path, library):
    (tmp_path / "mesh.py").write_text(MESH)
    preload = OUR_NCCL | {"LD_PRELOAD": str(BUILD / "lib" / library)}
    done = run(f"{TORCHRUN} mesh.py", tmp_path, **preload)
    assert done.returncode == 0, done.stderr


def test_another_pytorch_is_refused(tmp_path, monkeypatch):
    import tutti_torch

    package = shutil.copytree(Path(tutti_torch.__file__).parent, tmp_path / "tutti_torch")
    (package / "torch_version").write_text("2.0.0")
    monkeypatch.setattr(tutti_torch, "__file__", str(package / "__init__.py"))
    with pytest.raises(ImportError, match="built for torch 2.0.0, .* build it again"):
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("tutti", store=store, rank=0, world_size=1)
