"""Each call gives the right result, on each device, for tensors in order and out of order."""

import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import (
    DEVICES,
    all_gather_single,
    on_ranks,
    place,
    reduce_scatter_single,
    same,
    values,
)
from torch.distributed import ReduceOp

pytestmark = pytest.mark.parametrize("device", DEVICES)

# Empty, in a slot, in a window, and as a stream.
SHAPES = list(itertools.product([0, 3, 500, 40_001], [False, True]))
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def blanks(tensors, device, strided=False):
    return [place(torch.zeros_like(tensor), device, strided) for tensor in tensors]


@on_ranks(3)
def test_reductions(rank, size, device):
    for rows, strided in SHAPES:
        inputs = [values(r, size * rows, 2) for r in range(size)]
        total = sum(inputs[1:], inputs[0])
        dist.all_reduce(tensor := place(inputs[rank], device, strided))
        same(tensor, total)
        dist.reduce(tensor := place(inputs[rank], device, strided), 1)
        same(tensor, total if rank == 1 else inputs[rank])

        due = total[rank * rows :][:rows]
        [output] = blanks([due], device, strided)
        reduce_scatter_single(output, tensor := place(inputs[rank], device, strided))
        same([output, tensor], [due, inputs[rank]])
        reduce_scatter_single(output := tensor[rank * rows :][:rows], tensor)
        same(output, due)

        cuts = [0, rows, 2 * rows]
        [output] = blanks([total.split(cuts)[rank]], device, strided)
        dist.reduce_scatter(output, [place(t, device, strided) for t in inputs[rank].split(cuts)])
        same(output, total.split(cuts)[rank])


@on_ranks(3)
def test_gathers_and_scatters(rank, size, device):
    for rows, strided in SHAPES:
        inputs = [values(r, rows, 2) for r in range(size)]
        ours, whole = place(inputs[rank], device, strided), torch.cat(inputs)
        [output] = blanks([whole], device, strided)
        all_gather_single(output, ours)
        same(output, whole)
        [output] = blanks([whole], device, strided)
        all_gather_single(output, output[rank * rows :][:rows].copy_(ours))
        same(output, whole)

        uneven = [values(r, r * rows, 2) for r in range(size)]
        outputs = blanks(uneven, device, strided)
        dist.all_gather(outputs, place(uneven[rank], device, strided))
        same(outputs, uneven)

        outputs = blanks(inputs, device, strided) if rank == 2 else []
        dist.gather(ours, outputs, 2)
        same(outputs, inputs if rank == 2 else [])
        if hasattr(dist, "gather_single"):
            [output] = blanks([whole], device, strided)
            dist.gather_single(ours, output if rank == 1 else None, 1)
            same(output, whole * (rank == 1))

        [output] = blanks([inputs[0]], device, strided)
        dist.scatter(output, [place(t, device, strided) for t in inputs] if rank == 1 else None, 1)
        same(output, inputs[rank])
        dist.broadcast(ours, 2)
        same(ours, inputs[2])


@on_ranks(3)
def test_all_to_all(rank, size, device):
    for (rows, strided), even in itertools.product(SHAPES, [True, False]):

        def block(source, target, rows=rows, even=even):
            return values(9 * source + target, rows * (even or (source + 2 * target) % 4), 2)

        sent = [block(rank, other) for other in range(size)]
        due = [block(other, rank) for other in range(size)]
        outputs = blanks(due, device, strided)
        dist.all_to_all(outputs, [place(tensor, device, strided) for tensor in sent])
        same(outputs, due)

        splits = [] if even else [[*map(len, due)], [*map(len, sent)]]
        [output] = blanks([torch.cat(due)], device, strided)
        dist.all_to_all_single(output, place(torch.cat(sent), device, strided), *splits)
        same(output, torch.cat(due))


@on_ranks(3)
def test_an_output_may_overlap_the_input_anywhere(rank, size, device):
    for n, start in itertools.product([2, 30_000], [0, 1]):
        inputs = [values(r, size * n + 1) + r for r in range(size)]
        heads = [each[: size * n].chunk(size) for each in inputs]
        gathered = torch.cat([each[start:][:n] for each in inputs])
        exchanged = torch.cat([blocks[rank] for blocks in heads])

        x = place(inputs[rank], device)
        reduce_scatter_single(x[start:][:n], x[: size * n])
        same(x[start:][:n], sum(blocks[rank] for blocks in heads))
        x = place(inputs[rank], device)
        all_gather_single(x[: size * n], x[start:][:n])
        same(x[: size * n], gathered)
        x = place(inputs[rank], device)
        dist.all_gather([*x[: size * n].chunk(size)], x[start:][:n])
        same(x[: size * n], gathered)
        x = place(inputs[rank], device)
        dist.gather(x[start:][:n], [*x[: size * n].chunk(size)] if rank == 1 else None, 1)
        same(x[: size * n], gathered if rank == 1 else inputs[rank][: size * n])
        x = place(inputs[rank], device)
        dist.scatter(x[start:][:n], [*x[: size * n].chunk(size)] if rank == 1 else None, 1)
        same(x[start:][:n], heads[1][rank])
        x = place(inputs[rank], device)
        dist.all_to_all_single(x[start:][: size * n], x[: size * n])
        same(x[start:][: size * n], exchanged)
        x = place(inputs[rank], device)
        dist.all_to_all([*x[start:][: size * n].chunk(size)], [*x[: size * n].chunk(size)])
        same(x[start:][: size * n], exchanged)


@on_ranks(2)
def test_a_call_on_one_column_leaves_the_others_alone(rank, size, device):
    inputs = [values(r, 5, 3) + 2 * r for r in range(size)]
    first, second = (each[:, 1] for each in inputs)
    sources = [place(column, device) for column in (second, first)] if rank == 0 else None
    for call, columns in [
        (dist.all_reduce, [first + second] * 2),
        (lambda column: dist.broadcast(column, 1), [second] * 2),
        (lambda column: dist.reduce(column, 0), [first + second, second]),
        (lambda column: dist.scatter(column, sources, 0), [second, first]),
        (lambda column: (dist.recv if rank else dist.send)(column, 1 - rank), [first] * 2),
    ]:
        call((table := place(inputs[rank], device))[:, 1])
        due = inputs[rank].clone()
        due[:, 1] = columns[rank]
        same(table, due)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@on_ranks(3)
def test_every_dtype(rank, size, device):
    for dtype in [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]:
        inputs = [values(r, 7, 3, dtype=dtype) for r in range(size)]
        outputs = [place(inputs[rank], device, strided=r == 1) for r in range(size)]
        dist.all_gather(outputs, place(inputs[rank], device))
        same(outputs, inputs)

        wide = torch.complex128 if dtype in COMPLEX else torch.int64
        for op, fold in list(FOLDS.items())[
            : 1 if dtype in COMPLEX else 4 if dtype in FLOATS else 7
        ]:
            dist.all_reduce(tensor := place(inputs[rank], device), op)
            first, second, third = (each.to(wide) for each in inputs)
            same(tensor, fold(fold(first, second), third).to(dtype))
        if dtype != torch.bool:
            dist.all_reduce(tensor := place(torch.tensor(2 * rank).to(dtype), device), ReduceOp.AVG)
            same(tensor, torch.tensor(2).to(dtype))

    packed = torch.full([5], rank, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).to(device)
    dist.broadcast(packed, 2)
    same(packed.cpu().view(torch.uint8), torch.full([5], 2, dtype=torch.uint8))


@on_ranks(2)
def test_premultiplied_sum(rank, size, device):
    inputs = [values(r, 4, 2) for r in range(size)]
    for factor in 0.25, torch.tensor([0.25]).to(device):
        op = dist._make_nccl_premul_sum(factor)
        due = (inputs[0] + inputs[1]) / 4
        [output] = blanks([due[:2]], device)
        reduce_scatter_single(output, tensor := place(inputs[rank], device), op)
        same([output, tensor], [due[2 * rank :][:2], inputs[rank]])
        dist.all_reduce(tensor, op)
        same(tensor, due)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(3)
def test_coalesced_forms(rank, size, device):
    inputs = [[values(9 * r + n, size * n, 2) for n in (1, 0, 700)] for r in range(size)]
    totals = [sum(column) for column in zip(*inputs, strict=True)]
    wholes = [torch.cat(column) for column in zip(*inputs, strict=True)]
    shares = [total.tensor_split(size)[rank] for total in totals]

    def ours():
        return [place(tensor, device, strided=i == 0) for i, tensor in enumerate(inputs[rank])]

    dist.all_reduce_coalesced(tensors := ours())
    same(tensors, totals)
    dist.all_gather_coalesced(lists := [blanks(row, device) for row in inputs], ours())
    same(lists, inputs)
    for through in None, device:
        for call, due in (all_gather_single, wholes), (reduce_scatter_single, shares):
            outputs = blanks(due, device)
            with dist._coalescing_manager(device=through, async_ops=True) as batch:
                for output, tensor in zip(outputs, ours(), strict=True):
                    call(output, tensor)
            batch.wait()
            same(outputs, due)
    with dist._coalescing_manager(device=device):
        for root, tensor in enumerate(tensors := ours()):
            dist.broadcast(tensor, root)
    same(tensors, [inputs[root][root] for root in range(size)])


@on_ranks(3)
def test_send_and_receive(rank, size, device):
    after, before = (rank + 1) % size, (rank - 1) % size
    for rows, strided in SHAPES:
        sent = place(values(rank, rows, 2), device, strided)
        due = [values(before, rows, 2), values(after, rows, 2)]
        got = blanks(due, device, strided)
        batch = [dist.P2POp(dist.isend, sent, peer) for peer in (after, before)]
        batch += [dist.P2POp(dist.irecv, got[0], before), dist.P2POp(dist.irecv, got[1], after)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(got, due)
        if rank == 0:
            dist.send(sent, 2)
        elif rank == 2:
            assert dist.recv(sent, 0) == 0
            same(sent, values(0, rows, 2))


@on_ranks(2)
def test_messages_match_by_tag_and_then_by_order(rank, size, device):
    tags = [0, 1, 2**15 - 1, 2**15, 2**16, 2**16 + 1, 2**17, 2**31 - 1, -1]
    for length in 2, 50_000:
        messages = {
            (tag, n): values(tag % 97 + 100 * n, length) + n for tag in tags for n in (0, 1)
        }
        got = {key: place(torch.zeros(length), device) for key in messages}
        works = [
            dist.isend(place(m, device), 1 - rank, tag=tag) for (tag, _), m in messages.items()
        ]
        for tag, n in itertools.product(reversed(tags), (0, 1)):
            dist.recv(got[tag, n], 1 - rank, tag=tag)
        for work in works:
            work.wait()
        same([*got.values()], [*messages.values()])


@on_ranks(3)
def test_futures_carry_the_results(rank, size, device):
    tensors = [place(values(rank, n, 2), device, strided=n % 2) for n in range(1, 3000, 299)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    futures = [work.get_future().then(lambda done: done.value()[0] * 2) for work in works]
    for tensor, work, future in reversed([*zip(tensors, works, futures, strict=True)]):
        due = sum(values(r, *tensor.shape) for r in range(size))
        same([future.wait(), tensor], [2 * due, due])
        assert work.is_completed()
    work = dist.broadcast(tensors[0], 1, async_op=True)
    assert work.wait() and work.get_future().value()[0] is tensors[0]
