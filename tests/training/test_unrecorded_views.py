"""A view that is taken under `no_grad` shows the `requires_grad` of its base, and has no history."""

import pytest
import torch
from scripts import agree

import anabranch as ab

VIEWS = {
    "row": lambda w: w[0],
    "slice": lambda w: w.t()[:1],
    "iterated": lambda w: next(iter(w)),
    "attribute": lambda w: w.T,
    "unbound": lambda w: w.unbind()[1],
    "reshape": lambda w: w.reshape(-1),
    "reshape that copies": lambda w: w.t().reshape(-1),
    "ravel": lambda w: w.ravel(),
    "itself": lambda w: w.contiguous(),
    "contiguous that copies": lambda w: w.t().contiguous(),
    "gathered": lambda w: w[[0]],
    "squeezed of nothing": lambda w: w.squeeze(),
    "moved nowhere": lambda w: w.movedim(0, 0),
    "einsum": lambda w: torch.einsum("ab->ab", w),
    "flattened already": lambda w: w.flatten(1),
    "of a detached one": lambda w: w.detach()[0][None],
    "detached": lambda w: w[0].detach(),
    "computed": lambda w: w[0] * 1,
}


def asked(view, w, x):
    with torch.no_grad():
        v = view(w)
    return x * 2 if v.requires_grad else x


def used_with_gradients(view, w, x):
    with torch.no_grad():
        v = view(w)
    with torch.enable_grad():
        y = v * 2
    return y, y.requires_grad


def returned(view, w, x):
    computed = w * 2
    with torch.no_grad():
        return view(w), view(computed)


def listed(view, w, x):
    with torch.no_grad():
        views = [view(w) for _ in range(int(x.sum()))]
    return views[-1].requires_grad, views[0].sum()


def picked(view, w, x):
    with torch.no_grad():
        v = view(w) if x.sum() > 0 else view(w * 1)
    return v.requires_grad


def flags(result):
    results = result if isinstance(result, tuple) else [result]
    return [(x.requires_grad, x.is_leaf, x.tolist()) if torch.is_tensor(x) else x for x in results]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("use", [asked, used_with_gradients, returned, listed, picked])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_flag_is_eagers(view, use, mode):
    compiled, x = ab.jit(use, backend="torch"), torch.ones(2)
    plain = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    for w in (plain, plain.clone().requires_grad_(), torch.nn.Parameter(plain.t())):
        with mode():
            assert flags(compiled(view, w, x)) == flags(use(view, w, x))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_no_gradient_reaches_the_base_and_the_memory_is_shared(backend):
    def run(w, u):
        with torch.no_grad():
            row = w[0]
        return row, row.sum(), (row * u).sum(), row.is_leaf

    def script(jit):
        w, u = torch.rand(2, 2, requires_grad=True), torch.rand(2, requires_grad=True)
        row, alone, mixed, is_leaf = jit(run)(w, u)
        alone.backward()
        mixed.backward()
        return w.grad, u.grad, row.data_ptr() == w.data_ptr(), row.requires_grad, is_leaf

    agree(script, backend)


@pytest.mark.parametrize(
    "view",
    [
        *(torch.squeeze, torch.t, torch.ravel, torch.flatten, torch.atleast_1d),
        *(lambda y: y.permute(0), lambda y: y.transpose(0, 0), lambda y: torch.meshgrid(y, indexing="ij")[0]),
    ],
)
def test_a_view_that_changes_nothing_stops_the_gradient_unless_it_is_the_tensor_itself(view):
    def run(w):
        y = w * 2
        with torch.no_grad():
            target = view(y)
        return (target * w).sum(), target is y

    def script(jit):
        w = torch.tensor([1.0, 2.0], requires_grad=True)
        loss, is_itself = jit(run)(w)
        return torch.autograd.grad(loss, w), is_itself

    agree(script)


def test_a_view_whose_copy_is_written():
    def run(w):
        scores = w * 2
        with torch.no_grad():
            flipped = scores.t()
            weights = flipped.contiguous()
            weights += 1
        return (weights.t() * 2).sum() + scores.sum(), (flipped * 1).requires_grad

    agree(lambda jit: jit(run)(torch.ones(3, 2, requires_grad=True)))


def test_the_flag_in_inference_mode():
    compiled, x = ab.jit(asked), torch.ones(2)
    for w in (torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)):
        with torch.inference_mode():
            assert compiled(VIEWS["row"], w, x).equal(asked(VIEWS["row"], w, x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_it_prints_as_in_eager(mode, capsys):
    def show(w):
        with torch.no_grad():
            print(w[0], w[0] * 1)

    w = torch.ones(2, 2, requires_grad=True)
    with mode():
        show(w)
        want = capsys.readouterr().out
        ab.jit(show)(w)
    assert capsys.readouterr().out == want


def test_a_view_of_a_weight_that_the_call_has_frozen():
    def run(w):
        w.requires_grad_(False)
        with torch.no_grad():
            flag = w[0].requires_grad
        w.requires_grad_(True)
        return flag

    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert ab.jit(lambda: run(weight))() is run(weight) is False


def test_the_flag_is_that_of_the_first_base():
    def run(given, x):
        made = x.view(2, 2).requires_grad_()
        with torch.no_grad():
            return given[0].requires_grad, made[0].requires_grad

    def either(given, x):
        chosen = given if x.sum() > 0 else x * 2
        with torch.no_grad():
            return chosen[0]

    compiled, x = ab.jit(run), torch.ones(4)
    for given in (torch.ones(2, 2).requires_grad_(), view := torch.ones(4).view(2, 2).requires_grad_()):
        assert compiled(given, x) == run(given, x) == (given is not view, False)
    with pytest.raises(ab.CaptureError, match="a view on which `requires_grad` was set"):
        ab.jit(either)(view, x.view(2, 2))


def test_a_gradient_by_such_a_view_is_refused():
    def slope(w):
        with torch.no_grad():
            row = w[0]
        return torch.autograd.grad(row.square().sum() + w.sum(), [row, w], allow_unused=True)

    with pytest.raises(ab.CaptureError, match="a view that was made under `no_grad`"):
        ab.jit(slope)(torch.ones(2, 2, requires_grad=True))


def made_contiguous(w, is_leaf):
    with torch.no_grad():
        picked = w * 2 if w.sum() > 0 else w * 3
        kept = picked.requires_grad_() if is_leaf else picked
        return kept.contiguous(), kept.t().contiguous()


def test_contiguous_asks_for_the_strides_only_of_a_tensor_with_a_history():
    w = torch.ones(2, 3, requires_grad=True)
    assert all(node.op.name != "has_order" for node in ab.capture(made_contiguous, w, False).module.walk())
    agree(lambda jit: [[y.requires_grad for y in jit(made_contiguous)(w, is_leaf)] for is_leaf in (False, True)])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("use", [asked, used_with_gradients, listed, picked])
@pytest.mark.parametrize(
    "view",
    [lambda w: w.unsafe_chunk(2)[0], torch.view_as_complex, lambda w: torch.view_as_real(torch.view_as_complex(w))],
    ids=["unsafe", "complex", "back"],
)
def test_the_flag_of_an_unsafe_or_complex_view(view, use, mode):
    def script(jit):
        with mode():
            return [jit(use)(view, torch.ones(2, 2, requires_grad=flag), torch.ones(2)) for flag in (True, False)]

    agree(script)


def test_an_unsafe_chunk_of_an_argument_requires_no_grad():
    with torch.no_grad():
        half = ab.jit(lambda x: x.unsafe_chunk(2)[0])(x := torch.ones(4, requires_grad=True))
    assert not half.requires_grad and half.data_ptr() == x.data_ptr()
