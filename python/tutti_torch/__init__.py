"""The backends "tutti" and "tutti_cuda" of torch.distributed, which finds them by entry points."""

import atexit
import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

# A backend that is made already, for the next init_process_group.
_handed_over: list[Any] = []
# These come from _recovery.py, which imports PyTorch.
_RECOVERY = ["DroppedError", "Recovery", "group_from_store", "grow", "join", "recover", "ticket"]


def __getattr__(name: str) -> Any:
    if name not in _RECOVERY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("._recovery", __name__), name)


def start() -> None:
    """`import torch` ends by calling this."""
    import torch.distributed

    if not torch.distributed.is_available():
        return
    launched = "TUTTI_LAUNCHER" in os.environ
    # Newer PyTorch calls `register` itself, once the name is asked for.
    if launched or not hasattr(torch.distributed.Backend, "_ensure_backend_registered"):
        register()
    if launched:
        importlib.import_module("._redirect", __name__).install()


def register() -> None:
    """Makes the names known. Nothing is loaded until a group is made."""
    import torch.distributed

    torch.distributed.Backend.register_backend(
        "tutti", _create, extended_api=True, devices=["cpu", "cuda"]
    )
    torch.distributed.Backend.register_backend(
        "tutti_cuda", _create_as_nccl, extended_api=True, devices=["cuda"]
    )


def use_mappable_memory(on: bool = True) -> None:
    """New CPU tensors of 16 KiB and more lie where this machine's ranks read them in place."""
    _load().use_mappable_memory(on)


def check(group: Any = None) -> None:
    """Raises if one of the group's calls has failed on the GPU, as in a CUDA graph's replay."""
    import torch.distributed

    (group or torch.distributed.group.WORLD)._get_backend(torch.device("cuda")).check()


@functools.cache
def _load() -> ModuleType:
    import torch

    record = Path(__file__).with_name("torch_version")
    if not record.exists():
        raise ImportError(
            "tutti-torch was built before PyTorch was installed, so it has no backend: build it "
            "again, with pip's --force-reinstall, --no-deps and --no-cache-dir"
        )
    built_for = record.read_text()
    running = torch.__version__.partition("+")[0]
    if running != built_for:
        raise ImportError(
            f"tutti-torch was built for torch {built_for}, whose C++ ABI is not that of torch "
            f"{running}: build it again, with pip's --force-reinstall, --no-deps and "
            "--no-cache-dir"
        )
    backend = importlib.import_module("._backend", __name__)
    recorder = importlib.import_module("._recorder", __name__)
    recorder.install(backend)
    atexit.register(_finish, backend)
    atexit.register(recorder.write_after_failure, backend)
    return backend


def _finish(backend: ModuleType) -> None:
    """A program that has gone on without a call's result must not end as a success."""
    try:
        backend.finish()
    except RuntimeError as error:
        sys.stdout.flush()
        print(error, file=sys.stderr, flush=True)
        os._exit(1)


def _create_as_nccl(group: Any, options: Any) -> Any:
    backend = _create(group, options)
    backend.follow_nccl()
    return backend


def _create(group: Any, _options: Any) -> Any:
    if _handed_over:
        return _handed_over.pop()
    ranks, timeout, name = group.global_ranks_in_group, group.timeout, group.group_id
    if getattr(group, "enable_reconfigure", False):
        return _load().unconfigured(group.group_rank, group.group_size, timeout, name)
    world = importlib.import_module("._recovery", __name__).recovered_world()
    if world:
        return world.subset(ranks or [*range(group.group_size)], timeout, name)
    return _load().create(group.store, group.group_rank, group.group_size, timeout, name, ranks)
