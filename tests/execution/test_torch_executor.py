"""The generated Python: control flow, errors, effects and in-place updates."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from anabranch import settings
from anabranch.backends.torch import compile_module
from anabranch.ir import FLOAT, INT, Builder, DType, Region, TensorType, current, ops, structure
from anabranch.ir.rewrite import expand_composites
from anabranch.passes import strip_marks

VECTOR, INDICES = TensorType(DType.float32, (None,)), TensorType(DType.int64, (None,))


def build(params, body):
    with Builder() as builder:
        structure.function("main", params, body)
    return builder.module


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def put(x, at, value):
    return ops.update(x, ops.unsqueeze(value, axis=0), at, 1, 1, axes=(0,), combine="set")


def test_a_loop_of_updates_copies_its_input_once():
    def step(i, y):
        y = put(y, i + 1, ops.select(y, i, axis=0))
        ops.store(y, result=0)
        return [y]

    run, x = compile_module(build([VECTOR], lambda x: structure.count_up(x.size(0) - 1, [x], step))), torch.arange(9.0)
    copies = []
    original = torch.Tensor.clone
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "clone", lambda t: copies.append(t.numel()) or original(t))
        assert run([x])[0].tolist() == [0.0] * 9
    assert copies.count(9) == 1 and x.tolist() == list(range(9))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_update_leaves_live_views_alone(mode):
    def body(x):
        y = x + 1
        first = ops.select(y, 0, axis=0)
        return [put(y, 0, ops.like(x, 7.0)), first]

    with mode():
        y, first = compile_module(build([VECTOR], body))([torch.zeros(2)])
    assert y.tolist() == [7, 1] and first.item() == 1


def test_lists_are_values():
    def body(n):
        start = ops.list_new(item=INT)
        return [*structure.count_up(n, [start], lambda i, items: [ops.list_append(items, i)]), start]

    assert compile_module(build([INT], body))([3]) == [[0, 1, 2], []]


def test_nesting_beyond_pythons_limit():
    def nest(depth, x, scale):
        if not depth:
            return [x * scale]
        inner = lambda: structure.count_up(x.size(0), [x], lambda i, y: nest(depth - 1, y, scale))
        return structure.branch(x.size(0) > 0, inner, lambda: [x]) if depth == 30 else inner()

    run = compile_module(build([VECTOR, FLOAT], lambda x, scale: nest(30, x, ops.like(x, scale))))
    assert run([torch.ones(1), 3.0])[0].tolist() == [3]


def test_stores_are_committed_before_a_failure():
    def body(x, at):
        ops.store(x + 1, result=0)
        return [ops.select(x, at, axis=0)]

    seen = []
    with pytest.raises(IndexError):
        compile_module(build([VECTOR, INT], body))([torch.zeros(1), 4], seen.append)
    assert seen == [{0: torch.ones(1)}]


def test_probe_and_recursion():
    def body(n):
        with current().inside(Region()) as region:
            6 // n
        return [structure.attempt(region)]

    run = compile_module(build([INT], body))
    assert (run([0]), run([1])) == ([2], [0])
    with pytest.raises(RecursionError):
        compile_module(build([INT], lambda n: ops.call(n, callee="main", results=(INT,))))([1])


def test_numbers_stay_numbers():
    run = compile_module(build([VECTOR, FLOAT], lambda x, a: [a - x * a]))
    x = torch.ones(2)
    with Calls() as calls:
        (y,) = run([x, 3.0])
    assert "full" not in calls.names and y.tolist() == [0, 0]


def test_seeded_draws_are_eagers():
    draw = lambda kind: ops.random(0.0, 1.0, 20, kind=kind, dtype=DType.float32, device="cpu")
    run = compile_module(build([], lambda: [draw("normal"), draw("uniform")]))
    torch.manual_seed(3)
    want = [torch.randn(20), torch.rand(20)]
    torch.manual_seed(3)
    torch.testing.assert_close(run([]), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("combine", "want"), [("set", [3, 2]), ("add", [7, 4]), ("mul", [12, 4]), ("maximum", [3, 2]), ("minimum", [2, 2])]
)
def test_index_put(combine, want):
    body = lambda x, v, i: [ops.index_put(x, v, i, combine=combine, wrap=False, error="RuntimeError")]
    run = compile_module(build([VECTOR, VECTOR, INDICES], body))
    x, values = torch.full((2,), 2.0), torch.tensor([2.0, 2.0, 3.0])
    assert run([x, values, torch.tensor([0, 1, 0])])[0].tolist() == want
    for bad in (-1, 2):
        with pytest.raises(RuntimeError):
            run([x, values, torch.tensor([0, bad, 0])])


@pytest.mark.parametrize("body", [lambda x, n: [ops.reshape(x, n)], lambda x, n: [ops.slice_(x, n, 1, 1, axes=(0,))]])
def test_negative_bounds_are_not_pytorchs(body):
    with pytest.raises(RuntimeError):
        compile_module(build([VECTOR, INT], body))([torch.ones(2), -1])


def test_composites_equal_their_decompositions():
    def body(x, weight, matrix, mask):
        geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        row = ops.select(matrix, 0, axis=0)
        return [
            ops.conv(x, weight, groups=2, **geometry),
            ops.max_pool(x, kernel=(2, 2), **geometry),
            ops.attention(x, x, x, 0.3, mask, causal=True),
            ops.layer_norm(x, row, row, eps=1e-5),
            ops.linear(x, matrix, row),
            ops.logsumexp(ops.softmax(x, axis=1, log=True), axis=2),
            ops.gelu(ops.silu(x), approximate=True) + ops.relu(x),
        ]

    torch.manual_seed(0)
    inputs = [torch.randn(2, 4, 5, 5), torch.randn(6, 2, 2, 2), torch.randn(5, 5), torch.rand(5, 5) > 0.5]
    module = build([TensorType(DType(str(x.dtype)[6:]), (None,) * x.dim()) for x in inputs], body)
    want = compile_module(module)(inputs)
    torch.testing.assert_close(compile_module(strip_marks(expand_composites(module)))(inputs), want)


def test_updates_through_a_reshape_stay_in_place():
    def step(i, y):
        return [ops.reshape(put(ops.reshape(y, 6), i, ops.like(y, i)), 2, 3)]

    run = compile_module(build([VECTOR.with_shape((2, 3))], lambda x: structure.count_up(6, [x], step)))
    x = torch.ones(2, 3)
    with Calls() as calls:
        (y,) = run([x])
    assert y.tolist() == [[0, 1, 2], [3, 4, 5]] and x.sum() == 6 and calls.names.count("clone") == 1


def test_straight_lines_go_to_torch_compile(monkeypatch):
    """Dynamo traces them for real. Inductor's C++ build is left out, since it takes most of a minute."""
    graphs, original = [], torch.compile
    backend = lambda graph, inputs: graphs.append(graph) or graph
    monkeypatch.setattr(torch, "compile", lambda function, **options: original(function, backend=backend, **options))

    def body(x, y, scale, count):
        return structure.count_up(count, [x], lambda i, z: [put(ops.tanh(z * scale + y), i, ops.like(z, 1))])

    module = build([VECTOR, VECTOR, FLOAT, INT], body)
    run = compile_module(module, compile_regions=True)
    for size in (3, 5):
        inputs = [torch.rand(size), torch.rand(size), 0.5, 3]
        torch.testing.assert_close(run(inputs), compile_module(module)(inputs))
    assert graphs and "tanh" in graphs[0].code
    with pytest.raises(RuntimeError, match="must match") as caught:
        run([torch.rand(2), torch.rand(3), 0.5, 1])
    assert type(caught.value) is RuntimeError


def test_the_thread_count_caps_pytorchs(monkeypatch):
    monkeypatch.setattr(settings, "chosen_threads", 1)
    ask = {"name": "threads", "function": lambda: [torch.get_num_threads()], "results": (INT,), "effect": True}
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert compile_module(build([], lambda: ops.opaque(**ask)))([]) == [1] and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
