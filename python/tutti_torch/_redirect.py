"""Under `tutti`, a group that asks for gloo or nccl runs on our backend.

It keeps the name that it asked for, since frameworks choose their devices by that name.
"""

import functools
import inspect
import os
import sys
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

REPLACED = {"gloo", "nccl"}
OURS = {"tutti", "tutti_cuda"}
DEVICES = {"cpu", "cuda"}


def _is_served(config: Any) -> bool:
    """A group has one backend of ours, or none."""
    backends = config.get_device_backend_map()
    return set(backends) <= DEVICES and set(backends.values()) <= REPLACED


def _report_left(config: Any, rank: int) -> None:
    is_ours = OURS.intersection(config.get_device_backend_map().values())
    if "TUTTI_LAUNCHER_SUMMARY" in os.environ and rank <= 0 and not is_ours:
        print(
            f"tutti: a group of {config} is left to PyTorch, since only gloo and nccl on CPU and "
            "CUDA tensors are replaced",
            file=sys.stderr,
        )


def install() -> None:
    make_group, set_timeout = c10d._new_process_group_helper, c10d._set_pg_timeout
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make_our_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        config = c10d.BackendConfig(asked)
        if not _is_served(config):
            _report_left(config, call.arguments["group_rank"])
            return make_group(*args, **kwargs)
        call.arguments["backend"] = c10d.Backend("tutti")
        group, store = make_group(*call.args, **call.kwargs)
        if store is not None:  # Or else this rank is no member.
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(config)
            if config.get_device_backend_map().get("cuda") == "nccl":
                group._get_backend(torch.device("cuda")).follow_nccl()
        return group, store

    @functools.wraps(set_timeout)
    def set_our_timeout(timeout: Any, group: Any = None) -> None:
        group = c10d._get_default_group() if group is None else group
        if isinstance(group, c10d.ProcessGroup) and group.name() in (*OURS, "custom"):
            group.set_timeout(timeout)
        else:
            set_timeout(timeout, group)

    c10d._new_process_group_helper, c10d._set_pg_timeout = make_our_group, set_our_timeout
