"""`batch` against a Python loop over the rows."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import anabranch as ab

WIDTH = 4


def by_rows(fn, in_dims, *args):
    count = next(x.shape[axis] for x, axis in zip(args, in_dims) if axis is not None)
    rows = [fn(*[x if axis is None else x.select(axis, i) for x, axis in zip(args, in_dims)]) for i in range(count)]
    as_tensor = lambda x: torch.tensor(x, dtype=torch.float64) if type(x) is float else torch.as_tensor(x)
    return tree_map(lambda *xs: torch.stack([as_tensor(x) for x in xs]), *rows)


def gradients(result, inputs):
    outputs = [x for x in tree_leaves(result) if x.requires_grad]
    if not outputs:
        return [torch.zeros_like(x) for x in inputs]
    loss = sum((x * torch.arange(1, x.numel() + 1).reshape(x.shape).cos()).sum() for x in outputs)
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def batches():
    """Mixed signs, all positive, all negative, one row."""
    generator = torch.Generator().manual_seed(0)
    for count, change in [(9, lambda x: x), (5, torch.abs), (5, lambda x: -x.abs()), (1, lambda x: x)]:
        x = change(torch.randn(count, WIDTH, generator=generator, dtype=torch.float64))
        w = torch.randn(WIDTH, WIDTH, generator=generator, dtype=torch.float64) / 2
        yield x.requires_grad_(), torch.randint(0, WIDTH, (count,), generator=generator), w.requires_grad_()


def check(fn, backend, grad=True):
    in_dims = (0, 0, None)
    batched = ab.batch(fn, in_dims, backend=backend)
    with torch.set_grad_enabled(grad):
        for x, n, w in batches():
            got, want = batched(x, n, w), by_rows(fn, in_dims, x, n, w)
            torch.testing.assert_close(got, want, equal_nan=True)
            if grad:
                torch.testing.assert_close(gradients(got, (x, w)), gradients(want, (x, w)))
        empty = batched(x[:0], n[:0], w)
    torch.testing.assert_close(empty, tree_map(lambda y: y[:0], want))
    assert batched.captures == 1


def branch(x, n, w):
    if x.sum() > 0:
        y = torch.tanh(w @ x)
    else:
        y = x @ w + 1
    return y


def cheap_sides(x, n, w):
    first = x[0]
    if first > 0:
        return first.sqrt(), 1
    return first * first, 2


def unused_nans(x, n, w):
    root, ratio = x[0].sqrt() * 2, (x @ w / n).sum()
    if x[0] > 0:
        return root
    if n == 0:
        return x[1]
    return ratio


def early_returns(x, n, w):
    for _ in range(3):
        x = torch.tanh(F.linear(x, w)) + x
        if x.max() > 1.5:
            return x, True
        if n == 2:
            return -x, False
    return x * 2, False


def halving(x, n, w):
    steps = 0
    while x.norm() > 0.3:
        x = x / 2 + w[0] / 100
        steps += 1
    return x, steps


def counted(x, n, w):
    total = 0.0
    for i in range(n):
        x = torch.sin(w @ x) + i
        total += i / 2
    return x, total


def break_and_continue(x, n, w):
    seen = 0
    for i in range(x.shape[0]):
        if x[i] < -1:
            break
        if i == n:
            continue
        x = x + w[i]
        seen += 1
    else:
        x = x * 3
    return {"x": x, "seen": seen}


def nested_loops(x, n, w):
    for i in range(n):
        while x.abs().max() > 1:
            x = x * 0.5
            if x[i] > 0.4:
                return x, i
        x = x @ w * 3
    return x, -1


def shared_conditions(x, n, w):
    y = w[0]
    for i in range(w.shape[0]):
        if w[i, 0] > 0:
            y = y + x
    return y, w.sum(), 7


def sequence(x, n, w):
    inputs, h = torch.outer(x, w[0]), x * 0
    for t in range(n):
        h = torch.tanh(inputs[t] + w @ h) + inputs[:, t][n]
        if h[0] > 0:
            h = h + inputs[t].sum() + inputs[0][:t].sum()
    return h


def collatz(x, n, w):
    k, steps = int(n) * 3 + 1, 0
    while k != 1:
        k = k // 2 if k % 2 == 0 else 3 * k + 1
        steps += 1
    return steps


def numbers(x, n, w):
    a, k = x[0].item(), n.item()
    rounded = round(a * 3), math.floor(a), math.ceil(a), int(a * 2)
    return *rounded, a % 0.7, a // 0.3, math.sqrt(abs(a)), min(a, 0.5), max(k, 2), -k // 3, 7 % (k + 1), k**3, k * k - k


def indexing(x, n, w):
    y = x.clone()
    y[n] = w[n, 0]
    y[1:3] += x[:2]
    z = w.clone()
    z[:, n] = x
    z[int(n)] *= 2
    order = x.argsort()
    return y, z, w[order], x[order], w[:, -1 - int(n)], x.gather(0, order), z.narrow(1, int(n) // 2, 2)


def axes(x, n, w):
    m = torch.outer(x, x) + w
    reduced = m.sum(0), m.amax(1), m.prod(), m.max(0).values, m.argmin(), m.cumsum(1), m.logsumexp(0), m.softmax(1)
    moved = m.T.reshape(-1), m.flip(0), torch.cat([m, w]), x.expand(2, -1), m.topk(2).values, torch.full((2,), n.item())
    return reduced, moved, m @ w, w @ m, m @ m, F.gelu(m), F.silu(x), F.relu(x)


def layers(x, n, w):
    m = torch.outer(x, w[0])
    image, kernel = m[None, None], w[None, None, :2, :2]
    q, k = m[None], w[None]
    return (
        F.layer_norm(m, (WIDTH,), w[0], w[1]),
        F.layer_norm(w, (WIDTH,), x, x),
        F.linear(w, m, x),
        F.max_pool2d(F.conv2d(image, kernel, padding=1), 2),
        F.conv2d(w[None, None], image[..., :2, :2]),
        F.scaled_dot_product_attention(q, k, k, is_causal=True),
        F.scaled_dot_product_attention(k, k, q, attn_mask=m),
    )


def lists(x, n, w):
    states = [x]
    for i in range(w.shape[0]):
        states.append(torch.tanh(states[-1] + w[i]))
    last = states[1] if x[0] > 0 else states[-1] * 2
    return torch.stack(states)[-1], torch.stack(states).sum(0), last, states[int(n)]


def ragged_inside(x, n, w):
    kept = [x]
    for _ in range(n):
        kept.append(kept[-1] @ w)
    return x[x > 0].sum(), x[:n].sum(), torch.stack(kept).mean(0)


def depth(x, n):
    return x if n == 0 else depth(x.sin(), n - 1) * 2


def recursive(x, n, w):
    return depth(x @ w, int(n))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def own_gradients(x, n, w):
    y = checkpoint(branch, x, n, w, use_reentrant=False)
    with torch.no_grad():
        scale = x.abs().max()
    return Rounded.apply(y * 3) / scale


CONTROL = [branch, cheap_sides, early_returns, halving, counted, break_and_continue, nested_loops, shared_conditions]
OPERATIONS = [
    unused_nans,
    sequence,
    collatz,
    numbers,
    indexing,
    axes,
    layers,
    lists,
    ragged_inside,
    recursive,
    own_gradients,
]


@pytest.mark.parametrize("fn", CONTROL + OPERATIONS)
def test_values_and_gradients_on_torch(fn):
    check(fn, "torch")


def test_values_and_gradients_on_native():
    check(lambda *args: (cheap_sides(*args), nested_loops(*args)), "native")


def test_values_on_native():
    check(lambda *args: [fn(*args) for fn in (early_returns, break_and_continue, numbers, indexing)], "native", False)


def test_in_dims_nested_arguments_and_keywords():
    def fn(pair, y, *, scale):
        return pair["a"] * scale if y.sum() > 0 else pair["b"][0]

    a, b, y = torch.randn(3, 5), torch.randn(3, 5), torch.randn(5, 2)
    got = ab.batch(fn, (-1, 0), backend="torch")({"a": a, "b": [b]}, y, scale=2.0)
    torch.testing.assert_close(got, torch.where(y.sum(1, keepdim=True) > 0, a.T * 2, b.T))


def test_batch_of_batch_inside_jit():
    def distance(a, b):
        return (a - b).norm() if a[0] > b[0] else (a + b).sum()

    @ab.jit(backend="torch")
    def table(xs, ys):
        return ab.batch(ab.batch(distance, (None, 0)), (0, None))(xs, ys)

    xs, ys = torch.randn(3, 2), torch.randn(4, 2)
    torch.testing.assert_close(table(xs, ys), torch.tensor([[distance(a, b) for b in ys] for a in xs]))


def test_gradient_per_example():
    def loss(w, x):
        return (w @ x).tanh().sum() if x[0] > 0 else (w * x).sum() ** 2

    w, xs = torch.randn(3, 3), torch.randn(6, 3)
    got = ab.batch(ab.grad(loss), (None, 0), backend="torch")(w, xs)
    torch.testing.assert_close(got, torch.stack([torch.func.grad(loss)(w, x) for x in xs]))


def graph_of(fn, *args):
    return [node.op.name for node in ab.capture(ab.batch(fn, (0, 0, None)), *args).module.walk()]


def test_what_the_graph_holds():
    args = [x.detach() for x in next(batches())]
    for fn in cheap_sides, shared_conditions:
        assert "nonzero" not in graph_of(fn, *args)
    assert "loop" not in graph_of(branch, *args)


@pytest.mark.parametrize(
    "fn, bad, kind",
    [
        (lambda x: 1 // int(x), 0.0, ZeroDivisionError),
        (lambda x: 1 / x.item(), 0.0, ZeroDivisionError),
        (lambda x: math.sqrt(x.item()), -1.0, ValueError),
        (lambda x: math.exp(x.item()), 1e4, OverflowError),
        (lambda x: int(x.item()), math.nan, ValueError),
        (lambda x: int(x) * int(x), 1e10, OverflowError),
        (lambda x: torch.arange(3)[int(x)], 3.0, IndexError),
    ],
)
def test_errors_come_only_from_rows_that_run(fn, bad, kind):
    guarded = ab.batch(lambda x, on: fn(x if on else torch.ones(())) if on else fn(torch.ones(())), backend="torch")
    xs = torch.tensor([1.0, bad, 2.0])
    got = guarded(xs, torch.tensor([True, False, True]))
    assert got.tolist() == [fn(torch.tensor(x)) for x in (1.0, 1.0, 2.0)]
    with pytest.raises(kind):
        guarded(xs, torch.tensor([False, True, True]))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_square_roots_of_python_numbers_are_exact(backend):
    # Any bits, then the floats around powers of two, whose roots lie closest to halfway between two floats.
    bits = torch.randint(0x7FF << 52, (20000,), generator=torch.Generator().manual_seed(0))
    around = (torch.arange(1, 0x7FF)[:, None] << 52) + torch.arange(-3, 4)
    ends = torch.tensor([0.0, -0.0, 5e-324, 1.7976931348623157e308, math.inf], dtype=torch.float64)
    xs = torch.cat([torch.cat([bits, around.flatten()]).view(torch.float64), ends])
    root = ab.batch(lambda x: math.sqrt(x.item()), backend=backend)
    assert [x.hex() for x in root(xs).tolist()] == [math.sqrt(x).hex() for x in xs.tolist()]
    assert root(torch.tensor([math.nan], dtype=torch.float64)).isnan().all()


def test_raise_names_the_first_failing_row():
    def fn(x):
        if x < 0:
            raise KeyError(f"negative: {x.item()}")
        return x + 1

    batched = ab.batch(fn, backend="torch")
    assert batched(torch.tensor([1.0, 2.0])).tolist() == [2.0, 3.0]
    with pytest.raises(KeyError, match=r"negative: -2\.0"):
        batched(torch.tensor([1.0, -2.0, -3.0]))


def positives(x):
    return x[x > 0]


def two_lengths(x):
    return x[:1] if x[0] > 0 else x[:2]


def grows(x):
    while x.sum() < 3:
        x = torch.cat([x, x.new_ones(1)])
    return x


def prints(x):
    print(x)
    return x


def draws(x):
    return x + torch.rand(2)


def maybe_none(x):
    return x if x[0] > 0 else None


@pytest.mark.parametrize("fn", [positives, two_lengths, grows, prints, draws, maybe_none])
def test_refusals_name_the_line(fn):
    with pytest.raises(ab.CaptureError, match=r"test_batch\.py:\d+"):
        ab.batch(fn, backend="torch")(torch.tensor([[1.0, 2.0], [-1.0, 1.0]]))


def test_wrong_arguments():
    add = ab.batch(lambda a, b: a + b, backend="torch")
    with pytest.raises(ValueError, match="not 2 and 3"):
        add(torch.ones(2), torch.ones(3))
    with pytest.raises(TypeError, match="None in in_dims"):
        add(torch.ones(2), 1.5)
    with pytest.raises(ValueError, match="has 0 axes"):
        add(torch.ones(2), torch.ones(()))
    with pytest.raises(TypeError, match="2 entries"):
        ab.batch(torch.neg, (0, 0))(torch.ones(2))
    with pytest.raises(TypeError, match="in_dims"):
        ab.batch(torch.neg, "rows")


def test_disabled_batch_is_a_python_loop(monkeypatch):
    monkeypatch.setenv("ANABRANCH_DISABLE", "1")
    x, n, w = next(batches())
    torch.testing.assert_close(ab.batch(counted, (0, 0, None))(x, n, w), by_rows(counted, (0, 0, None), x, n, w))
