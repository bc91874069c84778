"""Runs a test's body on several ranks. They are forked, since importing PyTorch takes seconds."""

import ctypes
import functools
import inspect
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TUTTI_BUILD", ROOT / "build"))
LONG = bool(os.environ.get("TUTTI_TEST_LONG"))
DOUBLE = os.environ.get("TUTTI_TEST_DEVICE")
DEADLINE = 600 if LONG else 90
TIMEOUT = timedelta(seconds=60)

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork,
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # nor does CUDA once it is initialized.
HAS_GPU = torch.cuda.is_available()

needs_double = pytest.mark.skipif(
    HAS_GPU or not DOUBLE, reason="the CUDA driver's double is not built, or the real one is in use"
)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="PyTorch sees no GPU")
CUDA = [
    pytest.param("cuda", marks=needs_gpu),
    pytest.param("cuda-expandable", marks=needs_gpu),
    pytest.param("cuda-ahead", marks=needs_gpu),
]
DOUBLES = [pytest.param(name, marks=needs_double) for name in ("double", "double-mps")]
GPUS = [*DOUBLES, *CUDA]
DEVICES = ["cpu", *GPUS]

# PyTorch has renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@functools.cache
def double():
    """Adds the device of device.cc to PyTorch, and to the backend's devices."""
    library = ctypes.CDLL(DOUBLE, ctypes.RTLD_GLOBAL)
    torch.utils.rename_privateuse1_backend("gpudouble")
    module = type(sys)("gpudouble")
    vars(module).update(is_available=lambda: True, is_initialized=lambda: True)
    vars(module).update(device_count=lambda: 1, current_device=lambda: 0)
    torch._register_device_module("gpudouble", module)
    dist.BackendConfig(dist.Backend("tutti"))
    dist.Backend.backend_capability["tutti"].append("gpudouble")
    return library


def open_device(name, rank):
    os.environ["CUDA_DOUBLE_MPS"] = str(int(name == "double-mps"))
    if name == "cuda-ahead":  # Every call is posted, and queued on the GPU at once.
        os.environ.update(UCC_TL_CUDA_AHEAD_AFTER="0", UCC_TL_CUDA_ENQUEUE="captured")
    if name == "cpu":
        return torch.device("cpu")
    if name.startswith("double"):
        double()
        return torch.device("gpudouble", 0)
    if name == "cuda-expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def be_rank(body, rank, size, store, arguments):
    try:
        if "device" in arguments:
            arguments["device"] = open_device(arguments["device"], rank)
        if "store" in inspect.signature(body).parameters:  # It makes its own groups.
            body(rank, size, store=dist.FileStore(store), **arguments)
        else:
            dist.init_process_group(
                "tutti", store=dist.FileStore(store), rank=rank, world_size=size, timeout=TIMEOUT
            )
            body(rank, size, **arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
        return 0
    except BaseException:
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
        return 1


def wait_for(pids):
    codes: dict[int, int] = {}
    deadline = time.monotonic() + DEADLINE
    while len(codes) < len(pids):
        time.sleep(0.01)
        for pid in set(pids) - codes.keys():
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[pid] = os.waitstatus_to_exitcode(status)
            if codes.get(pid):
                deadline = min(deadline, time.monotonic() + 5)
    return [codes[pid] for pid in pids]


def on_ranks(size, quiet=True):
    """The body gets `rank` and `size` before pytest's arguments. If `quiet`, it prints nothing."""

    def decorate(body):
        def test(capfd, **arguments):
            pids = []
            with tempfile.TemporaryDirectory() as folder:
                for rank in range(size):
                    if not (pid := os.fork()):
                        os._exit(be_rank(body, rank, size, f"{folder}/store", arguments))
                    pids.append(pid)
                codes = wait_for(pids)
            said = "".join(capfd.readouterr())
            assert codes == [0] * size, said
            assert not (quiet and said), said

        names = {*inspect.signature(body).parameters, "capfd"} - {"rank", "size", "store"}
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        vars(test)["__signature__"] = inspect.Signature(parameters)
        return test

    return decorate


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randint(0 if dtype == torch.bool else 1, 3, shape, generator=generator)
    return numbers.to(dtype)


def place(tensor, device, strided=False):
    """A copy on `device`. If `strided`, its dimensions are stored backwards, and with gaps."""
    order = list(reversed(range(tensor.dim())))
    shape = [*(tensor.shape[d] for d in order), 2] if strided else tensor.shape
    room = torch.empty(shape, dtype=tensor.dtype, device=device)
    return (room[..., 1].permute(order) if strided else room).copy_(tensor)


def same(got, due):
    if isinstance(got, list):
        for pair in zip(got, due, strict=True):
            same(*pair)
    else:
        assert got.dtype == due.dtype
        assert got.cpu().tolist() == due.tolist() if got.numel() < 999 else got.cpu().equal(due)
