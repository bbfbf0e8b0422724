"""Operators with no definition: opaque nodes, custom operators, and `register_op`."""

import functools

import pytest
import torch

import anabranch as ab


def check(function, *calls, backend="torch"):
    """One capture gives eager's results and eager's writes for every call."""
    compiled = ab.jit(function, backend=backend)
    for args in calls:
        seen = []
        for run in (function, compiled):
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
            torch.manual_seed(0)
            seen.append((run(*copies), copies))
        torch.testing.assert_close(*seen)
    assert compiled.captures == 1


def square(n):
    return torch.arange(n * n).reshape(n, n).sin() + 3 * torch.eye(n)


@torch.library.custom_op("torchlib_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy().repeat(2, 0))


twice.register_fake(lambda x: x.repeat_interleave(2, 0))
twice.register_autograd(lambda ctx, grad: grad.unflatten(0, (-1, 2)).sum(1))


@torch.library.custom_op("torchlib_test::large", mutates_args=())
def large(x: torch.Tensor, limit: float) -> tuple[torch.Tensor, int]:
    """It has no fake kernel, and the size of its result depends on the data."""
    return x[x > limit], int((x > limit).sum())


@torch.library.custom_op("torchlib_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: int) -> None:
    x.add_(by)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_opaque_nodes_serve_every_size(backend):
    def run(a, b, steps):
        for _ in range(steps):
            b = torch.linalg.ldl_solve(*torch.linalg.ldl_factor(a), b[:, None])[:, 0]
            bump(b[:1], steps)
        kept, count = large(b, 0.25)
        return torch.histogram(b, 3).hist, torch.ops.torchlib_test.twice(kept), count

    check(run, *[(square(n), torch.ones(n), steps) for n, steps in [(3, 2), (1, 0), (5, 4)]], backend=backend)


def test_opaque_writes_reach_views_and_arguments():
    def run(x, y):
        torch.linalg.ldl_solve(*torch.linalg.ldl_factor(y), y + 1, out=x.T)
        bump(x[1:], 2)
        return x.nan_to_num_()

    check(run, (square(3), square(3)), (square(2), square(2)))


def test_random_opaque_nodes_keep_their_order_even_if_unused():
    def run(x):
        draw = functools.partial(torch.rrelu, -x, training=True)
        draw()
        return draw(), draw(), torch.rand(2)

    check(run, (torch.full((5,), 9.0),))


def test_a_generator_of_the_users_advances_once_for_each_draw():
    generator = torch.Generator()

    def run(x):
        return x + torch.randn(x.shape, generator=generator), torch.randperm(len(x), generator=generator)

    seen = []
    for function in (run, ab.jit(run, backend="torch")):
        generator.manual_seed(1)
        seen.append([function(torch.ones(n)) for n in (3, 5)])
    torch.testing.assert_close(*seen)


def test_gradients_pass_through_opaque_nodes():
    def run(a):
        return (twice(torch.linalg.eigvals(a).abs()) ** 2).sum()

    a = square(3).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(a), a) for f in (ab.jit(run, backend="torch"), run)))


def test_statistics_that_an_opaque_node_updates_get_no_history():
    def run(x, mean, variance):
        return torch.ops.aten._batch_norm_with_update(x, None, None, mean, variance, 0.5, 1e-5)[0]

    x, mean = square(3).requires_grad_(), torch.zeros(3)
    ab.jit(run, backend="torch")(x, mean, torch.ones(3))
    assert not mean.requires_grad and torch.allclose(mean, x.mean(0) / 2)


def test_an_opaque_node_raises_eagers_error():
    compiled = ab.jit(lambda a: torch.histogram(a, 2), backend="torch")
    compiled(torch.eye(2))
    with pytest.raises(RuntimeError, match="not finite"):
        compiled(torch.eye(2) / 0)


def test_a_result_of_another_rank_is_an_error():
    @torch.library.custom_op("torchlib_test::squeezed", mutates_args=())
    def squeezed(x: torch.Tensor) -> torch.Tensor:
        return x.squeeze().clone()

    compiled = ab.jit(lambda x: squeezed(x), backend="torch")
    compiled(torch.ones(2, 2))
    with pytest.raises(ab.CaptureError, match="rank"):
        compiled(torch.ones(2, 1))


def test_complex_views_can_be_read_but_not_written():
    def rotate(x, angle):
        return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(angle), angle)).flatten()

    def write(x):
        torch.view_as_complex(x).mul_(2)

    check(rotate, (square(2), torch.ones(2)), (square(4).view(8, 2), torch.ones(8)))
    with pytest.raises(ab.CaptureError, match="view_as_complex"):
        ab.jit(write)(square(2))


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda x: x.unsqueeze_(0), "shape of a tensor in place"),
        (lambda x: x.storage_offset(), "lies in memory"),
        (lambda x: x.apply_(abs), "leaves the graph"),
        (lambda x: x.to_sparse(), "dense"),
        (lambda x: torch.add(x, 1, out=torch.empty(0)), "shape of a tensor in place"),
    ],
)
def test_refusals_name_the_cause(function, cause):
    with pytest.raises(ab.CaptureError, match=cause):
        ab.jit(function, backend="torch")(square(2))


def test_register_op_replaces_every_spelling():
    @torch.library.custom_op("torchlib_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2 if x.sum() > 0 else -x

    def run(x):
        return halve(x), torch.ops.torchlib_test.halve(x), torch.ops.torchlib_test.halve.default(x)

    assert list(ab.capture(run, square(2)).opaque_ops) == ["torchlib_test::halve"]

    @ab.register_op(halve)
    def _(x):
        if x.sum() > 0:
            return x * 0.5
        return -x

    assert not ab.capture(run, square(2)).opaque_ops
    check(run, (square(2),), (-square(3),))


def test_register_op_defines_a_foreign_function():
    def foreign(x):
        return torch.from_numpy(x.numpy() + 1)

    ab.register_op(foreign, lambda x: x + 1)
    check(lambda x: foreign(x) * 2, (square(2),))
    for bad in [("name",), (foreign, 3), (foreign, foreign)]:
        with pytest.raises(TypeError):
            ab.register_op(*bad)
