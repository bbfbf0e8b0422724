"""Views and writes that eager refuses are refused, and a heap does not grow with the trips of a loop."""

import numpy as np
import pytest
import torch
from support import agree

import anabranch as ab
from anabranch.backends.torch import kernels


def assign(target, key, value):
    target[key] = value


def rows(x, y):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


WRITES = [
    lambda x, y: x[1:].add_(x[:-1]),
    lambda x, y: x[2:].add_(x[:2]),
    lambda x, y: x.add_(x.t()),
    lambda x, y: x.mul_(x[:]),
    lambda x, y: x.__isub__(x[0]),
    lambda x, y: x.div_(x[0, 1]),
    lambda x, y: x.fill_(x[0, 1]),
    lambda x, y: x.copy_(x[0]),
    lambda x, y: x[:, 0].add_(x[:, 1]),
    lambda x, y: x[1:].add_(x[:-1].clone()),
    lambda x, y: torch.add(x[1:], 1, out=x[:-1]),
    lambda x, y: assign(x, slice(1, None), x[:-1]),
    lambda x, y: assign(x, slice(None), x[0]),
    lambda x, y: assign(x, slice(None), x[0, 1]),
    lambda x, y: assign(x, [1, 0, 3, 2], x),
    lambda x, y: assign(x, [1], x[0]),
    lambda x, y: x.index_add_(0, torch.tensor([1]), x[:1]),
    lambda x, y: x[:2].add_(y),
    lambda x, y: x[1:3].add_(y),
    rows,
]


@pytest.mark.parametrize("write", WRITES)
def test_a_source_that_overlaps_its_target(write):
    found = []
    for run in (write, ab.jit(write, backend="torch")):
        x = torch.arange(1.0, 17).view(4, 4)
        try:
            run(x, x[1:3])
            found.append(x.tolist())
        except RuntimeError as error:
            found.append(str(error).startswith("unsupported operation") or error)
    assert found[0] == found[1]


def shifted(x, target, source, adds):
    if adds:
        x[target] += x[source]
    else:
        x[target] = x[source]
    return x


S = np.s_


@pytest.mark.parametrize(
    ("target", "source", "adds", "reads_what_it_wrote"),
    [
        (S[:, 1:], S[:, :-1], False, True),
        (S[1:, :3], S[:-1, 1:4], True, True),
        (S[:, :], S[:, :1], True, True),
        (S[:, ::2], S[:, :3], False, True),
        (S[::2, :2], S[:1, 1:3], False, True),
        (S[:, :-1], S[:, 1:], False, False),
        (S[:, 3:], S[:, :3], True, False),
        (S[:, 1::2], S[:, ::2], True, False),
        (S[:, :], S[:, -1:], True, False),
        (S[:, :], S[:, :1], False, False),
        (S[:, :3], S[:, ::2], False, False),
        (S[:4, 0], S[0, :4], False, False),
    ],
)
def test_a_source_with_gaps_is_refused_where_eager_reads_its_own_writes(target, source, adds, reads_what_it_wrote):
    def f(x):
        return shifted(x, target, source, adds)

    if reads_what_it_wrote:
        with pytest.raises(ab.CaptureError, match=r"(?s)still has to read.*clone"):
            ab.jit(f, backend="torch")(torch.randn(5, 6))
    else:
        agree(f, lambda: [(torch.randn(5, 6),)])


def test_native_code_refuses_only_the_sizes_that_overlap():
    def f(x, n: int):
        x[:, 2 : 2 + n] += x[:, :n]
        return x

    compiled = agree(f, lambda: [(torch.randn(3, 6), n) for n in (2, 1, 0)], "native", captures=None)
    with pytest.raises(ab.CaptureError, match="still has to read"):
        compiled(torch.randn(3, 6), 3)


def test_arrays_read_their_source_first():
    def f(a):
        a[:, 1:] = a[:, :-1]
        a[:, 1:] += a[:, :-1]
        a -= a[:, :1]
        return a

    a = np.arange(12.0).reshape(3, 4) ** 2
    assert ab.jit(f, backend="torch")(a.copy()).tolist() == f(a).tolist()


def test_a_view_of_an_argument_needs_fit_strides():
    compiled, x = ab.jit(lambda x: x.view(-1).sum(), backend="torch"), torch.ones(4, 4)
    assert compiled(x) == 16 and compiled(x[:, ::2]) == 8
    for unfit in (x.t(), x[:, :2]):
        with pytest.raises(RuntimeError, match="view size"):
            compiled(unfit)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(
    "make",
    [lambda x: x * 2, lambda x: torch.conv2d(x, torch.ones(3, 3, 1, 1)), lambda x: x.exp() if x.sum() > 0 else x.sin()],
)
def test_a_view_of_a_computed_tensor_needs_fit_strides(make, backend):
    def f(x):
        return make(x).view(len(x), -1).sum(1)

    compiled, x = ab.jit(f, backend=backend), torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(compiled(x), f(x))
    for function in (f, compiled):
        with pytest.raises(RuntimeError, match="view size"):
            function(x.contiguous(memory_format=torch.channels_last))


def wander(x, n: int):
    best = other = x
    for i in range(n):
        x += 1
        if i % 3 == 0:
            best = x
        if i % 2:
            x, other = x / 2, x
    return x + best + other


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_heap_that_is_collected(backend):
    agree(wander, lambda: [(torch.arange(3.0), n) for n in (0, 1, 2, 9, 40)], backend)


def test_a_heap_drops_what_a_loop_no_longer_carries(monkeypatch):
    lengths, sliced = [], kernels.list_slice
    monkeypatch.setattr(kernels, "list_slice", lambda items, *rest: lengths.append(len(items)) or sliced(items, *rest))
    x, found = torch.ones(2, requires_grad=True), []
    for run in (ab.jit(wander, backend="torch"), wander):
        found.append(torch.autograd.grad(run(x * 1, 40).sum(), x))
    torch.testing.assert_close(*found)
    assert lengths and max(lengths) < 12


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_weights_are_averaged_through_a_kept_state_dict(backend):
    model = torch.nn.Linear(2, 1, bias=False)
    kept = model.state_dict()
    kept["weight"].fill_(1)

    @torch.no_grad()
    def f(x):
        kept["weight"].lerp_(x, 0.5)
        return model(x)

    assert ab.jit(f, backend=backend)(torch.full((1, 2), 3.0)).item() == 12
    assert model.weight.tolist() == [[2, 2]]


def test_a_stack_of_channels_last_images_can_be_viewed_by_pixels():
    def f(x, steps):
        frames = torch.stack([x * step for step in range(steps)])
        return frames.permute(0, 1, 3, 4, 2).view(-1, 3)

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(ab.jit(f, backend="torch")(x, 3), f(x, 3))
