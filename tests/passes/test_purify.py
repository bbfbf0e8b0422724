"""Writes, views and aliases against eager, and what each kind of program costs once it is pure."""

import pytest
import torch
from fuzz.compare import compare

import anabranch as ab
from anabranch.capture import capture_call
from anabranch.execution import lower
from anabranch.ir import ops
from anabranch.ir.verify import verify


def matrices():
    torch.manual_seed(0)
    return [(torch.randn(shape), n) for shape, n in [((3, 4), 2), ((1, 3), 0), ((4, 1), 3), ((2, 2), 1)]]


def operations(function):
    module = lower(capture_call(function, matrices()[0], {}).module).module
    verify(module, pure=True)
    return [node.op for node in module.walk()]


def carried_and_joined(x, n: int):
    total = x * 0
    for i in range(n):
        total += x
        if total.sum() > 0:
            total = total * 2
        total[0] -= i
    return total


def written_before_it_escapes(x, n: int):
    made = []
    for i in range(n):
        y = x * i
        y[0] = 1
        made.append(y)
    return made


def chain_of_views(x, n: int):
    y = x.clone()
    y.t()[::2][None][0, :, -1][n:] = 7
    return y


def count_down(depths, n: int):
    if n > 0:
        depths[0] += n
        count_down(depths, n - 1)


def written_by_a_callee(x, n: int):
    y = x.clone()
    count_down(y, n)
    return y


def picked_at_run_time(x, n: int):
    y = x + 1
    picked = x[:, 1:] if n > 1 else y.t()
    picked[-1:].mul_(2)
    return y, picked


def reshape_copies_unless_a_size_is_one(x, n: int):
    y = x * 2
    flat, dense = y.t().reshape(-1), y.t().contiguous()
    flat += 1
    dense *= 3
    return y * 1, flat * 1, dense * 1


def results_keep_their_operands_order(x, n: int):
    y = x.t() * 2
    y.reshape(-1).zero_()
    y.t().view(-1)[0] = 5
    like = torch.zeros_like(y)
    like.reshape(-1).add_(1)
    return y, like


def impossible_view(x, n: int):
    return (x * 2).t().view(-1) * 1


def write_to_an_expanded_tensor(x, n: int):
    y = x.sum(0)
    y.expand(2, -1)[1].add_(1)
    y.expand(n, -1).add_(1)
    return y


def diagonal_and_windows(x, n: int):
    y = x.clone()
    y.diagonal().add_(1)
    (y.diagonal() if n else y[0])[-1] = 9
    return y


def maybe_nothing(x, n: int):
    y = x * 1
    picked = None
    for i in range(n):
        picked = y if i else x
        picked += 1
    return picked, y


def caught_write(x, n: int):
    y = x.clone()
    try:
        y += 1
        y[n] = 0
    except IndexError:
        y *= 2
    return y


VARIABLES = [carried_and_joined, written_before_it_escapes, chain_of_views, written_by_a_callee, caught_write]
OTHERS = [picked_at_run_time, reshape_copies_unless_a_size_is_one, results_keep_their_operands_order, impossible_view]
OTHERS += [write_to_an_expanded_tensor, diagonal_and_windows, maybe_nothing]


@pytest.mark.parametrize("function", VARIABLES + OTHERS)
@pytest.mark.parametrize("transposed", [False, True])
def test_as_eager(function, transposed):
    calls = lambda: [(x.t().contiguous().t() if transposed else x, n) for x, n in matrices()]
    assert compare(lambda: function, "torch", calls(), calls()) is None


@pytest.mark.parametrize("function", VARIABLES)
def test_no_heap_where_nothing_aliases(function):
    assert not {ops.index, ops.index_put, ops.list_set} & set(operations(function))


def test_a_chain_is_one_update():
    assert operations(chain_of_views).count(ops.update) == 1


def untracked(x, n: int):
    y = x * 3
    with torch.no_grad():
        y[0] *= 2
    y.detach()[-1].add_(1)
    return y * y


def detached_gains_a_history(x, n: int):
    y = x * 3
    own = y.detach()
    own += x.sin()
    return own * y


def picked_and_differentiated(x, n: int):
    y, z = x * 1, x * 2
    (y[:1] if n > 1 else z.detach()).add_(3)
    (y if n else z.t()).add_(x.sum())
    return y * z


@pytest.mark.parametrize("function", [untracked, detached_gains_a_history, picked_and_differentiated])
def test_gradients(function):
    compiled = ab.jit(function, backend="torch")
    for x, n in matrices():
        x.requires_grad_()
        got, want = ((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x, n), function(x, n)))
        torch.testing.assert_close(got, want)


def test_an_undecidable_layout_is_refused():
    def function(x, n: int):
        y = torch.rrelu(x, training=True)
        y.reshape(-1).zero_()
        return y

    with pytest.raises(ab.CaptureError, match="view or a copy"):
        ab.jit(function, backend="torch")(*matrices()[0])


class StoredThenWritten(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = None

    def forward(self, x, n: int):
        if self.kept is None or n == 3:
            self.kept = x.sum() * 1
        self.kept.add_(1)
        if n % 2:
            raise ValueError("odd")
        self.kept.mul_(2)
        return self.kept + 0


def test_a_failure_commits_what_a_stored_tensor_holds_by_then():
    assert compare(StoredThenWritten, "torch", matrices(), matrices()) is None


def test_a_write_to_a_row_is_refused_at_its_line():
    def function(x):
        x += 1
        return x

    with pytest.raises(ab.CaptureError, match=f"test_purify.py:{function.__code__.co_firstlineno + 1}"):
        ab.batch(function)(torch.ones(2, 2))
