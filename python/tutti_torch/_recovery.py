"""Groups that go on after a death: recover, grow and join."""

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import _handed_over, _load

NO_STEP = 2**64 - 1
_without_store: weakref.WeakSet[Any] = weakref.WeakSet()


class DroppedError(dist.DistBackendError):  # type: ignore[misc]
    """The others go on without this rank, or may do so. It can leave its groups and join again."""


class Recovery(NamedTuple):
    """It is the same on all members, but a process that has joined is told no `lost`."""

    group: Any
    lost: list[int]  # Ranks of the old group.
    joined: int  # They have the last ranks.
    step: int | None  # The least that a survivor has given.


def recover(
    group: Any = None,
    *,
    step: int | None = None,
    exclude: Sequence[int] = (),
    any_size: bool = False,
) -> Recovery:
    """Replaces a group, by default the world, by that of its survivors, who all call this."""
    return _change(group, step, exclude, any_size, None)


def grow(
    group: Any = None, *, step: int | None = None, wait_for: int = 0, any_size: bool = False
) -> Recovery:
    """Also admits the processes that wait in join(), once this rank has `wait_for` of them. If
    nobody is lost or waits, the group stays."""
    return _change(group, step, (), any_size, wait_for)


def ticket(group: Any = None) -> bytes:
    """Lets processes join through this rank, for as long as it is a member. It is a secret."""
    return bytes(_backend_of(group).ticket())


def join(ticket: bytes, *, timeout: timedelta = dist.constants.default_pg_timeout) -> Recovery:
    """Waits for the members' next grow(). Their new group becomes this process's world, unless it
    has one."""
    backend, lost, joined, step = _call(_load().join, ticket, timeout)
    group = _standalone(backend) if dist.is_initialized() else _make_world(backend, None)
    return Recovery(group, lost, joined, None if step == NO_STEP else step)


def group_from_store(
    store: Any, rank: int, size: int, timeout: timedelta = dist.constants.default_pg_timeout
) -> Any:
    """A group that needs no world, and that torch.distributed does not keep."""
    if not 0 <= rank < size:
        raise ValueError(f"a group of {size} has no rank {rank}")
    return _standalone(_load().create(store, rank, size, timeout, "", []), store)


def recovered_world() -> Any:
    """The world's backend, if its ranks share no store. Their new groups then come from it."""
    world = dist.group.WORLD
    return _backend_of(world) if world is not None and world in _without_store else None


def _call(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except _load().Dropped as error:
        raise DroppedError(*error.args) from None


def _backend_of(group: Any) -> Any:
    group = group or dist.distributed_c10d._get_default_group()
    backends = [group._get_backend(device) for device in group._device_types]
    if not backends or not all(isinstance(backend, _load().Backend) for backend in backends):
        raise ValueError('the group must have the backend "tutti", and no other')
    return backends[0]


def _standalone(backend: Any, store: Any = None) -> Any:
    group = dist.ProcessGroup(store or dist.HashStore(), backend.rank(), backend.size())
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device in "cpu", "cuda":
        group._register_backend(torch.device(device), kind, backend)
    return group


def _make_world(backend: Any, device: Any) -> Any:
    """Its store is this process's own, since the old one may have gone with its rank."""
    _handed_over.append(backend)
    dist.init_process_group(
        "tutti",
        store=dist.HashStore(),
        rank=backend.rank(),
        world_size=backend.size(),
        timeout=backend.options._timeout,
        device_id=device,
    )
    _without_store.add(dist.group.WORLD)
    return dist.group.WORLD


def _change(
    group: Any, step: int | None, exclude: Sequence[int], any_size: bool, joiners: int | None
) -> Recovery:
    if step is not None and not 0 <= step < NO_STEP:
        raise ValueError(f"a step is a whole number from 0 on, not {step}")
    old = _backend_of(group)
    group = group or dist.group.WORLD
    given = NO_STEP if step is None else step
    backend, lost, joined, least = _call(old.recover, given, exclude, any_size, joiners)
    if backend and group is dist.group.WORLD:
        device = group.bound_device_id
        for other in dist.distributed_c10d._world.pg_map if lost else []:
            other.abort()
        dist.destroy_process_group()
        group = _make_world(backend, device)
    elif backend:
        if group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)
        group = _standalone(backend)
    return Recovery(group, lost, joined, None if least == NO_STEP else least)
