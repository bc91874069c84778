"""Groups, their threads, and what happens when something goes wrong."""

import ctypes
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import TIMEOUT, all_gather_single, on_ranks, same, values

SHORT = timedelta(seconds=0.2)


def check_sum(rank, members, group=None):
    dist.all_reduce(tensor := torch.tensor([10**rank]), group=group)
    assert tensor.item() == sum(10**member for member in members)


def meet(name, size):
    """A barrier that does not use the library."""
    store = dist.distributed_c10d._get_default_store()
    if store.add(name, 1) == size:
        store.set(f"{name}/all", "")
    store.wait([f"{name}/all"])


@on_ranks(1)
def test_one_rank(rank, size):
    check_sum(rank, [0])
    all_gather_single(output := torch.zeros(5), values(1, 5))
    same(output, values(1, 5))
    dist.barrier()


@on_ranks(4)
def test_subgroups(rank, size):
    lists = [[0, 1], [1, 2, 3], [3], [0, 3]]
    groups = [(members, dist.new_group(members)) for members in lists]
    for members, group in groups:
        if rank in members:
            check_sum(rank, members, group)
            dist.broadcast(tensor := torch.tensor(rank), members[-1], group)
            assert tensor == members[-1]
    if rank in (1, 3):
        (dist.send if rank == 1 else dist.recv)(
            tensor := torch.tensor(rank), 4 - rank, groups[1][1]
        )
        assert tensor == 1
    dist.destroy_process_group(groups[1][1])
    check_sum(rank, range(size))


@on_ranks(2)
def test_groups_overtake_each_other_and_serve_threads(rank, size):
    groups = [dist.new_group() for _ in range(3)]
    tensors = [torch.full([100_000], float(i)) for i in range(3)]
    order = [0, 1, 2] if rank else [2, 1, 0]
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()

    def double_often(tensor, group):
        for _ in range(20):
            dist.all_reduce(tensor, group=group)

    threads = [threading.Thread(target=double_often, args=(tensors[i], groups[i])) for i in order]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(tensors, [torch.full([100_000], i * 2.0**21) for i in range(3)])


@on_ranks(3)
def test_a_store_that_an_earlier_group_has_used(rank, size, store):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    counts = []
    for turn in range(4):
        time.sleep(0.05 * (rank == turn))
        dist.init_process_group("tutti", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        check_sum(rank, range(size))
        dist.destroy_process_group()
        counts.append(descriptors())
    assert counts[1] == counts[-1]


@on_ranks(2)
def test_only_the_backend_with_nccls_rules_batches_messages(rank, size, store):
    for name in "tutti", "tutti_cuda":
        dist.init_process_group(name, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        assert backend.supports_coalescing == (name == "tutti_cuda")
        dist.destroy_process_group()


@on_ranks(3)
def test_over_the_network(rank, size, store):
    os.environ.update(TORCH_UCC_TLS="ucp", UCX_TLS="tcp,self", UCX_NET_DEVICES="lo")
    dist.init_process_group("tutti", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    inputs = [values(r, 200_000 * r) for r in range(size)]
    dist.all_gather(outputs := [*map(torch.zeros_like, inputs)], inputs[rank])
    same(outputs, inputs)
    check_sum(rank, range(size))
    if rank == 2:  # It is gone before its message is asked for.
        dist.send(torch.tensor(7), 0)
    elif rank == 0:
        time.sleep(0.5)
        dist.recv(tensor := torch.tensor(0), 2)
        assert tensor == 7


@on_ranks(2)
def test_objects_sparse_tensors_and_autograd(rank, size):
    dist.all_gather_object(objects := [None, None], {"rank": "x" * rank})
    assert objects == [{"rank": ""}, {"rank": "x"}]

    dense = [values(r, 6, 3) * (values(r + 5, 6, 1) > 1) for r in range(size)]
    for inputs in dense, [dense[0], torch.zeros(6, 3)]:
        dist.all_reduce(sparse := inputs[rank].to_sparse(1))
        same(sparse.to_dense(), inputs[0] + inputs[1])

    dist.broadcast(leaf := values(rank, 3, 4).t().requires_grad_(), 1)
    same(leaf, values(1, 3, 4).t())
    with torch.inference_mode():
        work = dist.all_reduce(values(rank, 3, 4).t(), async_op=True)
    same(work.get_future().wait(), [(values(0, 3, 4) + values(1, 3, 4)).t()])


@on_ranks(2)
def test_work_goes_on_while_python_holds_the_gil(rank, size, tmp_path):
    tensors = [torch.ones(4 << 20) for _ in range(2)]
    os.chdir(tmp_path)
    if rank == 0:
        for tensor in tensors:
            dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: None)
        work = dist.barrier(async_op=True)
        await_peer = b"touch held; timeout 30 sh -c 'until [ -e done ]; do sleep 0.01; done'"
        assert ctypes.PyDLL(None).system(await_peer) == 0  # A PyDLL's call keeps the GIL.
        work.wait()
    else:
        while not Path("held").exists():
            time.sleep(0.01)
        for tensor in tensors:
            dist.all_reduce(tensor)
        dist.barrier()
        Path("done").touch()
    same(tensors, [torch.full([4 << 20], 2.0)] * 2)


@on_ranks(2)
def test_a_barrier_follows_the_calls_before_it(rank, size):
    dist.all_reduce(column := torch.ones(1 << 21, 2)[:, 0], async_op=True)
    dist.barrier()
    same(column, torch.full([1 << 21], 2.0))


@on_ranks(2)
def test_waiting_leaves_the_core_free(rank, size):
    start = time.process_time()
    if rank == 0:
        work = dist.barrier(async_op=True)
        time.sleep(0.5)
        work.wait()
    else:
        time.sleep(1)
        dist.barrier()
    assert time.process_time() - start < 0.25


@on_ranks(2)
def test_destroying_a_group_ends_its_work(rank, size):
    time.sleep(0.1 * rank)
    dist.all_reduce(tensor := torch.ones(1 << 20), async_op=True)
    group = dist.group.WORLD
    dist.destroy_process_group()
    same(tensor, torch.full([1 << 20], 2.0))
    with pytest.raises(dist.DistBackendError, match="has been destroyed"):
        group.allreduce([tensor])


@on_ranks(2, quiet=False)
def test_a_receive_that_nobody_answers_does_not_hold_up_the_end(rank, size):
    work = dist.irecv(torch.zeros(1), 1 - rank)
    future = dist.irecv(torch.zeros(1), 1 - rank).get_future()
    time.sleep(0.05)
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="destroyed"):
        future.wait()
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        work.wait()


@on_ranks(2)
def test_a_forked_child_is_refused_and_harms_nobody(rank, size):
    if not (pid := os.fork()):
        try:
            dist.barrier()
        except dist.DistBackendError as error:
            dist.destroy_process_group()
            os._exit("forked child" not in str(error))
        os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    check_sum(rank, range(size))


@on_ranks(2, quiet=False)
def test_timeouts_name_the_late_rank(rank, size):
    group = dist.new_group()
    group.set_timeout(SHORT)
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(dist.DistBackendError, match="timed out after 200 ms"):
            work.wait(SHORT)
        late = "timed out after 0.2 s, waiting for rank 1"
        with pytest.raises(dist.DistBackendError, match=late):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(RuntimeError, match=late):
            dist.irecv(torch.ones(1), 1, group).get_future().wait()
        with pytest.raises(dist.DistBackendError, match=late):
            group.monitored_barrier(SHORT)
    meet("late", size)
    if rank == 1:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    assert work.wait() and work.get_future().value()[0] == 2


@on_ranks(2, quiet=False)
def test_a_monitored_barrier_may_have_no_time_at_all(rank, size):
    if rank == 0:
        late = "Rank 0 timed out in monitoredBarrier: .* after 0 s, waiting for rank 1"
        with pytest.raises(dist.DistBackendError, match=late):
            dist.group.WORLD.monitored_barrier(timedelta(0))
    meet("failed", size)


@on_ranks(2, quiet=False)
def test_a_retry_never_meets_a_peers_next_call(rank, size):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.4))
    meet("ready", size)
    time.sleep(0.6 * rank)
    errors = 0
    for number in 1, 10, 100:
        for _ in range(3):
            try:
                dist.all_reduce(tensor := torch.tensor([number]), group=group)
            except dist.DistBackendError:
                errors += 1
            else:
                assert tensor == 2 * number
                break
    assert errors or rank
    meet("done", size)


@on_ranks(4, quiet=False)
def test_errors_give_the_jobs_ranks_and_the_groups_name(rank, size):
    groups = [dist.new_group([2, 3], group_desc=name) for name in ("tensor_parallel", "dätä", None)]
    if rank == 2:
        groups[0].set_timeout(SHORT)
        late = 'group "tensor_parallel": rank 2\'s bcast .*, root 3 .* waiting for rank 3 '
        with pytest.raises(dist.DistBackendError, match=late):
            dist.broadcast(torch.ones(1), 3, groups[0])
    meet("late", size)
    if rank >= 2:
        differ = f'group "dätä": ranks disagree .*: rank {rank} called .*; rank {5 - rank} '
        with pytest.raises(dist.DistBackendError, match=differ):
            dist.all_reduce(torch.ones(rank), group=groups[1])
        if rank == 3:
            groups[2].abort()
        aborted = f'group "{groups[2].group_name}": rank 3 of a team of 2 .* has aborted it'
        with pytest.raises(dist.DistBackendError, match=aborted):
            dist.all_reduce(torch.ones(1), group=groups[2])
    meet("done", size)


@on_ranks(1, quiet=False)
def test_a_rank_that_never_comes(rank, size, store):
    for ours in 0, 1:
        with pytest.raises(RuntimeError, match="(?i)timeout|have come"):
            dist.init_process_group("tutti", store=store, rank=ours, world_size=2, timeout=SHORT)


@on_ranks(2, quiet=False)
def test_ranks_that_disagree_get_the_librarys_text(rank, size):
    with pytest.raises(dist.DistBackendError, match="ranks disagree on call 1: rank . called"):
        dist.all_reduce(torch.ones(4 + rank))
    with pytest.raises(dist.DistBackendError, match="float32 has no operation bxor"):
        dist.all_reduce(torch.ones(4), dist.ReduceOp.BXOR)
    check_sum(rank, range(size))


@on_ranks(2)
def test_bad_arguments_are_refused_by_name(rank, size):
    two, three = torch.ones(2), torch.ones(3)
    for call, error, text in [
        (lambda: all_gather_single(three, two), ValueError, "3 elements where 2 times 2"),
        (lambda: all_gather_single(two.int(), two[:1]), TypeError, "both int and float"),
        (lambda: dist.all_gather([two], two), ValueError, "1 tensors for 2 ranks"),
        (lambda: dist.all_to_all_single(three, three), ValueError, "does not split evenly"),
        (lambda: dist.all_to_all_single(two, three, [1, 1], [1, 1]), ValueError, "have 2 rows"),
        (lambda: dist.all_to_all_single(two, two, [3, -1], [1, 1]), ValueError, "size of 3"),
        (lambda: dist.all_reduce(two.bool(), dist.ReduceOp.AVG), TypeError, "AVG does not take"),
        (lambda: dist.broadcast(two, group_src=2), ValueError, "has no rank 2"),
        (lambda: dist.group.WORLD.send([two], 2, 0), ValueError, "has no rank 2"),
    ]:
        with pytest.raises(error, match=text):
            call()
    check_sum(rank, range(size))


@on_ranks(2, quiet=False)
def test_a_death_is_an_exception(rank, size):
    dist.barrier()
    meet("ready", size)
    if rank == 1:
        os._exit(0)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 of a team of 2 \(.*\) has died"):
        dist.all_reduce(torch.ones(1 << 20))


@on_ranks(3, quiet=False)
def test_an_abort_ends_calls_here_and_there(rank, size):
    if rank == 0:
        threading.Timer(0.1, dist.group.WORLD.abort).start()
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="its process group was aborted"):
            dist.all_reduce(torch.ones(1 << 20))
    meet("aborted", size)


@on_ranks(2, quiet=False)
def test_the_profiler_and_the_debug_wrapper_see_calls(rank, size):
    with torch.autograd.profiler.profile() as profile:
        check_sum(rank, range(size))
    assert "tutti:all_reduce" in [event.name for event in profile.function_events]
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    check_sum(rank, range(size), dist.new_group())
