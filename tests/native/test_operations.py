"""Every operation against the torch executor, with general and with specialised sizes."""

import itertools
import math

import pytest
import torch
from native.graphs import agree, assert_same, build, outcome

import anabranch as ab
from anabranch.backends import native
from anabranch.backends import torch as reference
from anabranch.backends.native.loops import COMPUTE_TYPES
from anabranch.backends.native.lower.context import RULES
from anabranch.errors import BackendError
from anabranch.ir import OPS, DType, ops, structure
from anabranch.ir.ops.scalars import FUNCTIONS

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 7.25, -30.0, 100.0, 1e-3, math.inf, -math.inf, math.nan]
ELEMENTWISE = [op for op in OPS.values() if op.elementwise and op.name not in ("where", "cast", "gelu", "complex")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_operation_of_a_pure_module_has_a_rule():
    removed = {"write", "view", "gather_view", "as_strided", "contiguous", "arranged", "watch", "keep_history"}
    removed |= {"tap", "requires_grad", "has_order", "stride", "to_pairs", "from_pairs"}
    primitives = {name for name, op in OPS.items() if op.decomposition is None}
    assert primitives - RULES.keys() == removed | {"gradient", "custom_gradient", "checkpoint", "batch_call"}


def test_other_devices_are_refused():
    with pytest.raises(BackendError, match="meta"):
        native.compile_module(build(lambda x: [ops.to_device(x, device="meta")], torch.ones(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool])
def test_elementwise(dtype):
    if dtype.is_floating_point:
        a, b = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=dtype)] * 2).T
    else:
        a, b = torch.cartesian_prod(torch.tensor([0, 1, -1, 2, -7, 100]), torch.tensor([1, -1, 2, -3, 5, 70])).T.to(
            dtype
        )
        b = a.flip(0) if dtype is torch.bool else b

    def body(x, y):
        results = [ops.where(x < y, x, y)]
        for op, operands in itertools.product(ELEMENTWISE, ([x], [x, y])):
            try:
                op.infer([operand.type for operand in operands], {})
            except TypeError:
                continue
            results += [op(*operands)] if x.dtype is not DType.bool or op is not ops.relu else []
        if x.dtype.is_float:
            results += [ops.gelu(ops.minimum(x, ops.like(x, 1e3)), approximate=flag) for flag in (False, True)]
            x = ops.apply("where", abs(x) < 101, x, 0)
        return results + [ops.cast(x, dtype=other) for other in COMPUTE_TYPES]

    agree(body, [a, b], [a[:1], b], [a[:0], b[:1]], [a[:2], b[:3]], specialised=False)


def test_integer_division_by_zero():
    x = torch.arange(5)
    agree(lambda a, b: [a // b], [x, x + 1], [x, x], [x[:0], x[:1]])


def test_python_numbers():
    numbers = {"i": [0, 1, -1, 7, -20], "f": [*EDGES, 1e3], "b": [False, True]}
    cases = [(fn, kinds[:-2]) for fn, (_, signatures) in FUNCTIONS.items() for kinds in signatures.split()]

    def body(chosen, *pool):
        results = []
        for place, (fn, kinds) in enumerate(cases):
            operands = [pool[3 * "ifb".index(kind) + at] for at, kind in enumerate(kinds)]
            results += structure.branch(chosen.eq(place), lambda: [ops.scalar(*operands, fn=fn)], lambda: [None])
        return results

    blank = [0] * 3 + [0.0] * 3 + [False] * 3
    module = build(body, 0, *blank)
    runner, expected = native.compile_module(module), reference.compile_module(module)
    for place, (fn, kinds) in enumerate(cases):
        for operands in itertools.product(*(numbers[kind] for kind in kinds)):
            pool = list(blank)
            for at, (kind, operand) in enumerate(zip(kinds, operands, strict=True)):
                pool[3 * "ifb".index(kind) + at] = operand
            got, want = (outcome(run, [place, *pool]) for run in (runner, expected))
            got, want = (found if isinstance(found, type) else found[place] for found in (got, want))
            close = isinstance(want, float) and got == pytest.approx(want, rel=1e-13, nan_ok=True)
            assert type(got) is type(want) and (close or got == want), (fn, operands)
            assert want != 0 or repr(got) == repr(want), (fn, operands)


def test_an_int_beyond_64_bits_is_an_error():
    run = native.compile_module(build(lambda a, b: [a * b], 1, 1))
    assert run([2**31, 2**31]) == [2**62]
    assert outcome(run, [2**32, 2**31]) is outcome(run, [2**64, 0]) is OverflowError


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_reductions(dtype):
    def body(x):
        results = []
        for axes in [(0,), (2,), (0, 2), (0, 1, 2)]:
            results += [ops.reduce(x, fn=fn, axes=axes) for fn in ("sum", "max")]
            results.append(ops.reduce(x > 1, fn="all" if 0 in axes else "any", axes=axes))
        for axis, fn in [(0, "max"), (2, "min")]:
            results += [*ops.arg_reduce(x, fn=fn, axis=axis), ops.scan(x, fn=fn, axis=axis)]
        flat = ops.reshape(x, ops.product(x.shape))
        results += [*ops.arg_reduce(flat, fn="max", axis=0), ops.argsort(x, 1, axis=1, descending=True)]
        return [*results, ops.reduce(x, fn="prod", axes=(1,)), ops.scan(x, fn="sum", axis=1)]

    x = torch.randint(-9, 9, (19, 3, 37)).to(dtype)
    spoiled = x.clone()
    if dtype.is_floating_point:
        spoiled[3, 1, 20] = spoiled[7, 1, 20] = spoiled[3, 1, 4] = math.nan
        spoiled[5, 0], spoiled[:, 2, 2] = math.inf, -math.inf
    agree(body, [x], [spoiled], [x[:1, :1, :1]], [x[:0]], specialised=dtype is torch.float32)


def test_a_long_sum_stays_accurate():
    (total,) = native.compile_module(build(lambda x: [ops.reduce(x, fn="sum", axes=(0,))], torch.ones(1)))(
        [torch.full((3_000_000,), 0.1)]
    )
    assert total.item() == pytest.approx(300_000, rel=1e-6)


def test_normalisations():
    def body(x, weight):
        results = [ops.layer_norm(x * 2, weight, weight, eps=1e-5), ops.sum_to(x, 1, weight.size(0))]
        for axis in (0, 1):
            results += [ops.softmax(x + weight, axis=axis, log=bool(axis)), ops.logsumexp(x, axis=axis)]
        return [*results, ops.softmax(x, axis=1, log=False), ops.sum_to(x, x.size(0), 1)]

    x, weight = torch.randn(21, 50), torch.randn(50)
    masked = x.masked_fill(x > 1, -math.inf).index_fill(0, torch.tensor(2), -math.inf)
    agree(body, [x, weight], [masked, weight], [x[:0], weight], [x[:, :1], weight[:1]], [x, weight[:3]])


def test_views_and_updates():
    def body(x, at, count):
        rows, columns = x.shape
        turned = ops.permute(x * 2, dims=(1, 0))
        window = ops.slice_(x, at, count, 2, axes=(1,))
        updated = ops.update(x + 1, window, 1, count, 1, axes=(1,), combine="add")
        return [
            ops.reshape(turned, rows * columns),
            ops.reshape(window, rows, 1, count, 1),
            ops.flip(ops.select(turned, -at, axis=0), axes=(0,)),
            ops.expand(ops.unsqueeze(window, axis=0), 2, rows, count),
            ops.concat(window, ops.exp(x), ops.full(at, rows, 2, dtype=x.dtype, device="cpu"), axis=1),
            ops.update(updated, ops.slice_(updated, 0, count, 1, axes=(1,)), 1, count, 1, axes=(1,), combine="set"),
            ops.iota(count, device="cpu") * at,
            ops.nonzero(x > 0),
        ]

    x = torch.randn(5, 70)
    agree(body, [x, 3, 33], [x.T, 1, 2], [x[:0], 0, 0], [x, 3, 35], [x, 71, 0], [x, 0, -1], [x, 0, 2**62])


@pytest.mark.parametrize("wrap", [False, True])
def test_indexing(wrap):
    attrs = {"wrap": wrap, "error": "IndexError" if wrap else "RuntimeError"}

    def body(x, rows, columns):
        picked, points = ops.index(x, rows, **attrs), ops.index(x * 2, rows, columns, **attrs)
        return [
            picked,
            ops.index(x > 0, ops.unsqueeze(rows, axis=1), columns, **attrs),
            ops.index(x, ops.select(columns, 0, axis=0), **attrs),
            ops.index_put(x, picked, rows, combine="add", **attrs),
            ops.index_put(x, points, rows, columns, combine="maximum", **attrs),
        ]

    x, rows, columns = torch.randn(30, 20), torch.randint(0, 30, (41,)), torch.randint(0, 20, (41,))
    calls = [[x, rows, columns], [x, rows - 30, columns[:1]], [x, rows[:0], columns[:1]], [x, rows + 9, columns]]
    agree(body, *calls, [x, rows - 39, columns], [x, rows[:3], columns])


def test_products():
    def body(x, weight, bias, batch):
        row, whole = ops.select(x, 0, axis=0), ops.cast(x * 9, dtype=DType.int64)
        column = ops.unsqueeze(row, axis=1)
        return [
            ops.relu(ops.linear(x, weight, bias)),
            ops.linear(row, weight),
            ops.matmul(weight, column),
            ops.matmul(ops.permute(column, dims=(1, 0)), column),
            ops.matmul(column, ops.unsqueeze(bias, axis=0)),
            ops.matmul(batch, ops.permute(batch, dims=(0, 2, 1))),
            ops.matmul(x, ops.permute(batch, dims=(0, 2, 1))),
            ops.matmul(batch, ops.permute(ops.constant(value=fixed, dtype=x.dtype, device="cpu"), dims=(1, 0))),
            ops.matmul(whole, ops.permute(whole, dims=(1, 0))),
        ]

    fixed = torch.randn(50, 20).numpy()
    x, weight, bias, batch = torch.randn(5, 20), torch.randn(33, 20), torch.randn(33), torch.randn(3, 4, 20)
    agree(body, [x, weight, bias, batch], [x[:1], weight[:0], bias[:0], batch[:0]], [x, weight.T, bias, batch])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_windows_and_attention(dtype):
    def body(x, weight, mask):
        geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return [
            ops.conv(x, weight, groups=2, **geometry),
            ops.max_pool(x, kernel=(3, 2), **geometry),
            ops.attention(x, x, x, 0.3, mask, causal=False),
        ]

    x, weight, mask = torch.randn(2, 4, 9, 8, dtype=dtype), torch.randn(6, 2, 3, 3, dtype=dtype), torch.rand(9, 9) > 0.3
    agree(body, [x, weight, mask], [x, weight, mask[:1]], [x[..., :2], weight, mask], specialised=False)


def test_lists():
    def body(items, numbers, x, at):
        longer = ops.list_insert(ops.list_append(items, x * 2), at, x)
        changed = ops.list_delete(ops.list_set(longer, at, x + 1), -2)
        nested = ops.list_new(items, changed, item=items.type)
        return [
            ops.list_stack(ops.list_concat(changed, changed)),
            ops.list_cat(longer, axis=1),
            ops.list_slice(longer, 2, 2, -at),
            ops.list_get(ops.list_get(nested, 1), at),
            ops.list_tensor(ops.list_append(numbers, ops.list_len(items)), dtype=DType.float32, device="cpu"),
            ops.list_stack(ops.list_new(total := ops.reduce(x, fn="sum", axes=(0, 1)), total * 2, item=total.type)),
            items,
        ]

    x = torch.randn(2, 3)
    agree(body, [[x, x.T.T], [1, 2], x, 1], [[x], [], x, 9], [[x.T], [], x, 1], [[x], [4], x, 2], specialised=False)


def test_draws_follow_the_seed_of_pytorch():
    def body(n):
        made = {"dtype": DType.float32, "device": "cpu"}
        normal = ops.random(1.0, 2.0, n, kind="normal", **made)
        order = ops.random(0, 0, n, kind="permutation", dtype=DType.int64, device="cpu")
        return [normal, order, ops.bernoulli(ops.full(0.25, n, **made))]

    run = native.compile_module(build(body, 1))
    torch.manual_seed(1)
    normal, order, coins = first = run([20_000])
    assert abs(normal.mean() - 1) < 0.1 and abs(normal.std() - 2) < 0.1 and abs(coins.mean() - 0.25) < 0.02
    assert order.sort().values.tolist() == list(range(20_000)) and not torch.equal(run([20_000])[0], normal)
    torch.manual_seed(1)
    assert_same(run([20_000]), first)


def test_a_convolution_takes_over_what_follows_it():
    def body(x, weight, mean, scale):
        def block(y, *bias):
            y = ops.conv(y, weight, *bias, stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)
            return (y - ops.reshape(mean, 4, 1, 1)) * ops.reshape(ops.exp(scale), 1, 4, 1, 1) + 0.5

        return [ops.relu(block(x, mean) + block(x * 2)), block(x) * x]

    inputs = [torch.randn(2, 4, 5, 6), torch.randn(4, 4, 3, 3) / 6, torch.randn(4), torch.randn(4)]
    agree(body, inputs)


def test_long_columns_are_reduced_in_blocks():
    def body(x):
        return [ops.reduce(x, fn="sum", axes=(1,)), ops.reduce(x > 8, fn="any", axes=(1,)), ops.logsumexp(x, axis=1)]

    agree(body, [torch.randint(-9, 10, (2, 1003, 150)).float()])


def test_sizes_that_overflow_are_errors():
    def body(n):
        part = ops.full(1.0, n, dtype=DType.float32, device="cpu")
        return [ops.concat(part, part, part, part, axis=0), ops.full(0, n, n, dtype=DType.int64, device="cpu")]

    run = native.compile_module(build(body, 1))
    assert run([2])[0].tolist() == [1.0] * 8
    assert outcome(run, [2**62]) is outcome(run, [2**62 + 1]) is outcome(run, [2**58]) is RuntimeError


def test_a_product_of_positions_can_be_gathered():
    def body(one, n):
        steps = ops.iota(n, device="cpu")
        table = ops.unsqueeze(steps, axis=1) * steps
        return [ops.index(table, ops.expand(one, n), steps, wrap=False, error="IndexError")]

    agree(body, [torch.tensor([3]), 20])


def test_an_operand_that_would_be_gathered_often_is_copied():
    def body(points, centres):
        gaps = ops.unsqueeze(points, axis=1) - centres
        distances = ops.reduce(gaps * gaps, fn="sum", axes=(2, 3))
        return [
            ops.arg_reduce(distances, fn="min", axis=1)[1],
            ops.permute(centres, dims=(2, 1, 0))
            * ops.unsqueeze(ops.unsqueeze(ops.permute(points, dims=(0, 2, 1)), axis=3), axis=0),
        ]

    agree(body, [torch.randint(-9, 9, (70, 2, 3)).float(), torch.randint(-9, 9, (19, 2, 3)).float()])


def test_a_composite_without_a_rule_is_decomposed(monkeypatch):
    for name in ("silu", "softmax"):
        monkeypatch.delitem(RULES, name)
    agree(lambda x: [ops.softmax(ops.silu(x), axis=1, log=False)], [torch.randn(3, 5)], specialised=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mask_does_not_hide_a_key_that_is_nan(dtype):
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.arange(5)[None] < 3)

    q, k, v = torch.randn(3, 1, 2, 5, 4, dtype=dtype)
    k[0, 0, 4, 1] = torch.nan
    found = ab.jit(attend, backend="native")(q, k, v)
    assert found[0, 0].isnan().all()
    torch.testing.assert_close(found, attend(q, k, v), equal_nan=True)
