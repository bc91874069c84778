"""Adds our calls to the dumps of PyTorch's flight recorder."""

import functools
import json
import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Dump = dict[str, Any]
# PyTorch's analyser knows these by other names.
NAMES = {"sparse_all_reduce": "all_reduce"}
# The analyser wants one tensor in the place of a list that has one for each rank.
LISTS = {"all_gather": "output", "reduce_scatter": "input"}


def _entry(record: Any, group_id: int) -> Dump:
    group, name = record.group, record.title.removeprefix("tutti:")
    entry = {
        "record_id": record.id,
        "pg_id": group_id,
        "process_group": (group.name, group.description),
        "collective_seq_id": record.collectives,
        "p2p_seq_id": record.messages,
        "op_id": record.collectives + record.messages,
        "is_p2p": record.peer is not None,
        "time_created_ns": record.created_ns,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None if record.failed else record.ended_ns or None,
        "state": "completed" if record.ended_ns and not record.failed else "scheduled",
        "retired": bool(record.ended_ns),
        "timeout_ms": int(1000 * record.timeout) if math.isfinite(record.timeout) else 0,
        "frames": [],
    }
    for side, shapes in ("input", record.inputs), ("output", record.outputs):
        sizes, types = [list(sizes) for sizes, _ in shapes], [dtype for _, dtype in shapes]
        if LISTS.get(name) == side and sizes[1:] and sizes == sizes[:1] * len(group.ranks):
            sizes, types = [[len(sizes), *sizes[0]]], types[:1]
        entry |= {f"{side}_sizes": sizes, f"{side}_dtypes": types}
    if record.peer is not None:
        name += f" {group.rank}{'->' if name == 'send' else '<-'}{record.peer}"
    # It also refuses a backend whose name it does not know.
    return entry | {
        "profiling_name": f"{'nccl' if record.on_gpu else 'gloo'}:{NAMES.get(name, name)}"
    }


def _add_records(dump: Dump, records: list[Any], with_entries: bool, only_active: bool) -> Dump:
    group_ids: dict[str, int] = {}
    first_id = 1 + max(map(int, dump.setdefault("pg_status", {})), default=-1)
    for record in sorted(records, key=lambda record: record.id):
        group = record.group
        group_id = group_ids.setdefault(group.name, first_id + len(group_ids))
        entry = _entry(record, group_id)
        if group.name not in dump.setdefault("pg_config", {}):
            config = {"name": group.name, "desc": group.description, "ranks": str(group.ranks)}
            dump["pg_config"][group.name] = config
        status = dump["pg_status"].setdefault(
            str(group_id), {"last_started_collective": -1, "last_completed_collective": -1}
        )
        status["last_enqueued_collective"] = record.collectives
        if entry["state"] == "completed" and record.peer is None:
            status["last_completed_collective"] = record.collectives
        if with_entries and not (only_active and entry["state"] == "completed"):
            dump.setdefault("entries", []).append(entry)
    return dump


def _wrap(backend: ModuleType, own: Callable[..., bytes], as_json: bool) -> Callable[..., bytes]:
    names = ["includeCollectives", *([] if as_json else ["includeStackTraces"]), "onlyActive"]

    @functools.wraps(own)
    def dump(*args: Any, **kwargs: Any) -> bytes:
        options = dict(zip(names, args, strict=False)) | kwargs
        merged = _add_records(
            (json.loads if as_json else pickle.loads)(own(*args, **kwargs)),
            backend.records(),
            options.get("includeCollectives") is not False,
            bool(options.get("onlyActive")),
        )
        return json.dumps(merged).encode() if as_json else pickle.dumps(merged)

    return dump


def install(backend: ModuleType) -> None:
    module = torch._C._distributed_c10d
    for name in "_dump_fr_trace", "_dump_nccl_trace":
        for suffix in "", "_json":
            if own := getattr(module, name + suffix, None):
                setattr(module, name + suffix, _wrap(backend, own, as_json=bool(suffix)))


def write_after_failure(backend: ModuleType) -> None:
    """As PyTorch does after a timeout, if the program has said where."""
    prefix = os.environ.get("TORCH_FR_DUMP_TEMP_FILE") or os.environ.get(
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
    )
    failed = [record.group for record in backend.records() if record.failed] if prefix else []
    if failed:
        dump = torch._C._distributed_c10d._dump_fr_trace()
        Path(f"{prefix}{failed[0].ranks[failed[0].rank]}").write_bytes(dump)
