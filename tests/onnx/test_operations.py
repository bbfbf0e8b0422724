"""Each operation in ONNX Runtime against the same graph on PyTorch's kernels, on awkward values and sizes."""

import itertools
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from anabranch.backends import onnx as backend
from anabranch.backends.onnx.graph import MAX_NESTING
from anabranch.backends.onnx.legalise import RULES
from anabranch.backends.onnx.operators import _ELEMENTWISE, TRANSLATIONS
from anabranch.backends.torch import compile_module
from anabranch.errors import ExportError
from anabranch.ir import BOOL, FLOAT, INT, OPS, Builder, DType, ListType, TensorType, ops, structure
from anabranch.ir.interface import patterns
from anabranch.ir.interface.signature import Parameter, Signature
from anabranch.ir.ops.scalars import FUNCTIONS
from anabranch.ir.verify import IMPURE

onnxruntime.set_default_logger_severity(4)
NAN, INF = math.nan, math.inf
FLOATS = [
    0.0,
    1e-9,
    -1e-4,
    0.3,
    0.5,
    -0.5,
    -0.75,
    1.0,
    -1.0,
    1.5,
    2.0,
    2.5,
    -3.0,
    -3.3,
    8.0,
    20.0,
    -50.0,
    1e4,
    INF,
    -INF,
    NAN,
]
INTS = [0, 1, -1, 2, -2, 3, 7, -7, 31, 63, 64, 100, 2**31 - 1, -(2**31), 2**53 + 1, -(2**62) - 3]


def type_of(value):
    if isinstance(value, list):
        return ListType(type_of(value[0]))
    if isinstance(value, torch.Tensor):
        return TensorType(DType(str(value.dtype)[6:]), (None,) * value.ndim)
    return {bool: BOOL, int: INT, float: FLOAT}[type(value)]


def to_onnx(value):
    return [to_onnx(item) for item in value] if isinstance(value, list) else np.asarray(value)


@pytest.fixture
def export(tmp_path):
    def run(body, example):
        with Builder() as builder:
            main = structure.function("main", list(map(type_of, example)), body)
        names = [f"x{place}" for place in range(len(example))]
        parameters = tuple(Parameter(name, "POSITIONAL_ONLY", patterns.Leaf(at)) for at, name in enumerate(names))
        result = patterns.sequence(tuple, [patterns.Leaf(place) for place in range(len(main.results))])
        backend.export(tmp_path / "m.onnx", builder.module, Signature(parameters, len(names), result))
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
        return builder.module, lambda *call: session.run(None, dict(zip(names, map(to_onnx, call))))

    return run


def differences(got, want, label):
    if isinstance(want, list):
        if len(got) != len(want):
            return [f"{label}: length {len(got)}, not {len(want)}"]
        return [text for pair in zip(got, want) for text in differences(*pair, label)]
    want = np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return [f"{label}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"]
    tolerance = 30 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
    tolerance = {8: 1e-13, 2: 2e-3}.get(want.itemsize, tolerance) if tolerance else 0
    close = np.isclose(got, want, tolerance, tolerance, equal_nan=True) if tolerance else got == want
    return (
        []
        if close.all()
        else [f"{label} at {np.argwhere(~close)[:3].tolist()}: {got[~close][:3]}, not {want[~close][:3]}"]
    )


@pytest.fixture
def agree(export):
    """Both sides give the same results, or both fail."""

    def run(body, calls, labels=None):
        module, model = export(body, calls[0])
        reference, faults = compile_module(module), []
        for number, call in enumerate(calls):
            try:
                wanted = reference(call)
                if any(type(value) is int and abs(value) >= 2**63 for value in wanted):
                    raise OverflowError
            except (ArithmeticError, ValueError, IndexError, RuntimeError) as error:
                try:
                    model(*call)
                    faults.append(f"call {number} does not fail with {error!r}")
                except Exception as failure:
                    assert "ONNXRuntimeError" in str(failure)
                continue
            for label, got, want in zip(labels or itertools.count(), model(*call), wanted):
                want = torch.view_as_real(want) if isinstance(want, torch.Tensor) and want.is_complex() else want
                faults += differences(got, want, f"call {number}, result {label}")
        assert not faults, "\n".join(faults[:20])

    return run


def test_every_operation_has_a_form():
    by_hand = {"if", "loop", "call", "check", "undefined", "emit", "store", "clone", "not", "and", "or", "xor", "ne"}
    refused = {"eigh", "svd", "least_squares", "sample", "opaque", "probe", "load", "overwrite", "snapshot"}
    earlier = {op.name for op in IMPURE} | {op.name for op in OPS.values() if op.rule.__module__.endswith("transforms")}
    earlier |= {"to_pairs", "from_pairs"}
    covered = {op.name for op in (*RULES, *TRANSLATIONS)} | {op.name for op in OPS.values() if op.decomposition}
    assert set(OPS) <= covered | set(_ELEMENTWISE) | by_hand | refused | earlier


def applicable(types):
    """The elementwise operations without attributes that take these types."""
    found = []
    for op in OPS.values():
        try:
            found += [op] * bool(op.elementwise and op.infer(types, {}))
        except TypeError:
            pass
    return [op for op in found if op is not ops.relu or types[0].dtype is not DType.bool]


@pytest.mark.parametrize("dtype", "float16 float32 float64 uint8 int8 int16 int32 int64 bool".split())
def test_elementwise(agree, dtype):
    values = torch.tensor(FLOATS, dtype=torch.float64) if "float" in dtype else torch.tensor(INTS)
    x = values.to(getattr(torch, dtype))
    y = x if "float" in dtype or dtype == "bool" else x[(x != 0) & (x != -1)]
    unary, binary = applicable([type_of(x).with_shape([1])]), applicable([type_of(x).with_shape([1])] * 2)

    def body(a, b):
        return [*(op(a) for op in unary), *(op(a, b) for op in binary), ops.where(a < b, a, b)]

    agree(body, [(x[:, None], y), (x[:0, None], y)], [*unary, *binary, "where"])


def test_casts(agree):
    dtypes = [dtype for dtype in DType if not dtype.is_complex]

    def body(*xs):
        return [ops.cast(ops.cast(x, dtype=dtype), dtype=DType.float64) for x in xs for dtype in dtypes]

    agree(body, [(torch.tensor([0.0, 0.7, 3.9, 100.3]), torch.tensor([0, -1, 300, 2049]), torch.tensor([True, False]))])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numbers(agree, name):
    samples = {"b": [True, False], "i": [0, 1, -7, 3, 70], "f": [0.0, -1.0, 0.5, 2.5, -7.25, 1e3, INF, NAN]}
    for signature in FUNCTIONS[name][1].split():
        calls = list(itertools.product(*(samples[letter] for letter in signature[:-2])))
        agree(lambda *numbers: [ops.scalar(*numbers, fn=name)], calls)


def test_the_signs_of_zero_remainders_and_quotients(export):
    run = export(lambda a, b: [a % b, a // b], [1.0, 1.0])[1]
    for a, b in itertools.product([0.0, -0.0, 4.0, -4.0], [2.0, -2.0]):
        assert [repr(float(x)) for x in run(a, b)] == [repr(a % b), repr(a // b)]


def test_an_int_that_overflows_fails_the_run(agree):
    for name in ("add", "sub", "mul"):
        agree(lambda a, b: [ops.apply(name, a, b)], [(2**61, 2), (2**62 + 9999, 2**62), (-(2**62) - 9999, 2**62)])


def grids(dtype):
    torch.manual_seed(0)
    ties = torch.randint(-2, 3, (4, 5, 3)).to(dtype)
    odd = ties.clone()
    if dtype.is_floating_point:
        odd[0, 1], odd[0, 3, 0], odd[1, 0, 0], odd[1, 2, 0], odd[2], odd[3, 4, 1] = NAN, NAN, NAN, INF, -INF, NAN
    elif dtype is torch.int64:
        odd += 2**60
    return [(ties,), (odd,), (ties[:1, :1],), (ties[:0],), (ties[:, :0],), (ties[..., :0],)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8])
def test_reductions(agree, dtype):
    def total(x):
        found = [ops.reduce(x, fn=fn, axes=axes) for fn in ("sum", "prod") for axes in [(), (1,), (0, 2), (0, 1, 2)]]
        found += [ops.reduce(x > 0, fn=fn, axes=axes) for fn in ("any", "all") for axes in [(1,), (0, 1, 2)]]
        found += [ops.scan(x, fn=fn, axis=1) for fn in ("sum", "prod", "max", "min")]
        found += [ops.argsort(x, x.size(1), axis=1, descending=down) for down in (False, True)]
        found += [ops.argsort(x, x.size(2) // 2, axis=2, descending=True), ops.nonzero(x > 0), ops.flip(x, axes=(0, 2))]
        return [*found, ops.sum_to(x, 1, x.size(1), ops.apply("minimum", x.size(2), 1))]

    def extremes(x):
        found = [ops.reduce(x, fn=fn, axes=axes) for fn in ("max", "min") for axes in [(1,), (1, 2)]]
        return found + [value for fn in ("max", "min") for value in ops.arg_reduce(x, fn=fn, axis=1)]

    def products(x):
        return [ops.matmul(x, ops.permute(x, dims=(0, 2, 1)))]

    for body in (total, extremes, products):
        agree(body, grids(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_composites(agree, dtype):
    def rows(x):
        found = [ops.softmax(x, axis=axis, log=log) for axis in (1, 2) for log in (False, True)]
        found += [ops.gelu(ops.apply("where", abs(x) < INF, x, NAN), approximate=rough) for rough in (False, True)]
        return [*found, ops.logsumexp(x, axis=1), ops.layer_norm(x, eps=1e-5)]

    agree(rows, grids(dtype))

    def dense(x, w, b):
        mask = ops.unsqueeze(ops.iota(x.size(1), device="cpu"), axis=1) > 0
        attended = [ops.attention(x, x, x, 0.5, causal=True), ops.attention(x, x, x, 0.5, mask, causal=False)]
        return [ops.linear(x, w, b), ops.linear(b, w), ops.layer_norm(x, b, b, eps=1e-3), *attended]

    shapes = [(2, 4, 3), (0, 4, 3), (2, 0, 3), (2, 4, 2)]
    agree(dense, [tuple(torch.randn(s, dtype=dtype) for s in (shape, (3, 3), (3,))) for shape in shapes])

    def windows(x, w):
        geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return [ops.conv(x, w, groups=2, **geometry), ops.max_pool(x, kernel=(3, 2), **geometry)]

    images = [torch.randn(shape, dtype=dtype) for shape in [(2, 4, 5, 6), (0, 4, 5, 6), (1, 4, 5, 2), (1, 4, 3, 3)]]
    images[-1][0, 0, 1, 0], images[-1][0, 2] = NAN, -INF
    agree(windows, [(image, torch.randn(6, 2, 3, 2, dtype=dtype)) for image in images])


GRID = torch.arange(12.0).view(3, 4)
WINDOWS = [(0, 4, 1), (1, 2, 2), (3, 0, 1), (9, 0, 1), (-1, 1, 1), (2, 3, 1), (0, -1, 1), (0, 2, 0), (0, 2, 3)]
INDICES = [([0, 2, 2], [1, 3, 3]), ([-1], [0, -4]), ([], []), ([3], [0]), ([0], [4]), ([0, 1], [0, 1, 2]), ([-4], [0])]
INDEXED = [(GRID, *(torch.tensor(index, dtype=torch.int64) for index in pair)) for pair in INDICES]
MOVES = {
    "slice": (lambda x, *window: [ops.slice_(x, *window, axes=(1,))], [(GRID, *window) for window in WINDOWS]),
    "update": (
        lambda x, start, count, step: [
            ops.update(
                x, ops.slice_(x, 2, 1, 1, 1, 1, 1, axes=(0, 1)), start, count, step, 1, 2, 1, axes=(1, 0), combine=c
            )
            for c in ("set", "add")
        ],
        [(GRID, *window) for window in WINDOWS],
    ),
    "update rows": (
        lambda x, start, count: [
            ops.update(x, ops.full(7, 1, 1, dtype=x.dtype, device="cpu"), start, count, 1, axes=(1,), combine="set")
        ],
        [(GRID, *window[:2]) for window in WINDOWS],
    ),
    "select": (lambda x, at: [ops.select(x, at, axis=1)], [(x, at) for x in (GRID, GRID[:0]) for at in (0, -4, 4, -5)]),
    "reshape": (
        lambda x, a, b: [ops.reshape(x, a, b)],
        [(GRID, 6, 2), (GRID, -1, 2), (GRID, 0, 4), (GRID[:0], 7, 0), (GRID, 5, 2)],
    ),
    "expand": (lambda x, a: [ops.expand(x, 2, a, 4)], [(GRID[:n], a) for n in (1, 3) for a in (0, 1, 3, -1)]),
    "concat": (lambda a, b: [ops.concat(a, b, axis=0)], [(GRID, GRID[:0]), (GRID, GRID[:0, :1]), (GRID, GRID[:, :1])]),
    "factories": (
        lambda n: [
            ops.iota(n, device="cpu"),
            ops.cast(ops.full(n, n, dtype=DType.bfloat16, device="cpu"), dtype=DType.int32),
        ],
        [(3,), (0,), (-1,)],
    ),
    "nonzero": (lambda x: [ops.nonzero(x)], [(torch.tensor(True),), (torch.tensor(False),)]),
    **{
        f"index {count} {wrap}": (
            lambda x, *indices, count=count, wrap=wrap: [ops.index(x, *indices[:count], wrap=wrap, error="IndexError")],
            INDEXED,
        )
        for count in (1, 2)
        for wrap in (False, True)
    },
    "index_put": (
        lambda x, i, j: [
            ops.index_put(x, ops.cast(i + j, dtype=x.dtype), i, j, combine=combine, wrap=True, error="IndexError")
            for combine in ("set", "add", "mul", "maximum", "minimum")
        ],
        INDEXED + [(torch.where(GRID > 10, NAN, GRID), *INDEXED[0][1:])],
    ),
    "index_put rows": (
        lambda x, i, j: [
            ops.index_put(x > 3, ops.select(x, 0, axis=0) > 1, i, combine="set", wrap=True, error="IndexError")
        ],
        INDEXED,
    ),
}
LISTS = [([GRID[0], GRID[1], GRID[2]], at) for at in (0, 2, -1, -3, 3, -4)] + [([GRID[0], GRID[1, :2]], 1)]
MOVES |= {
    "get": (lambda items, at: [ops.list_get(items, at)], LISTS),
    "set": (lambda items, at: [ops.list_set(items, at, ops.list_get(items, 1))], LISTS),
    "insert": (lambda items, at: [ops.list_insert(items, at, ops.list_get(items, 1))], LISTS),
    "delete": (lambda items, at: [ops.list_delete(items, at)], LISTS),
    "stack": (lambda items, at: [ops.list_stack(items)], LISTS),
    "cat": (lambda items, at: [ops.list_cat(ops.list_concat(items, items), axis=0)], LISTS),
    "slice list": (lambda items, at: [ops.list_slice(items, 1, abs(at), -1)], LISTS),
    "tensor": (
        lambda items, n: [ops.list_tensor(ops.list_slice(items, 0, n, 1), dtype=DType.float32, device="cpu")],
        [([4, 5], 2), ([4, 5], 0)],
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_movement_and_lists(agree, name):
    agree(*MOVES[name])


def test_a_list_that_starts_with_one_shape_may_get_another(agree):
    def body(x, n):
        first = ops.full(1, 3, dtype=x.dtype, device="cpu")
        grow = lambda i, y, items: [ops.concat(y, x, axis=0), ops.list_insert(items, 0, y)]
        y, items = structure.count_up(n, [first, ops.list_new(first, item=first.type)], grow)
        return [y.size(0), ops.list_get(items, 0).size(0)]

    agree(body, [(GRID[0], n) for n in (0, 1, 3)])


@pytest.mark.parametrize("appends", ["once", "twice", "sometimes"])
@pytest.mark.parametrize("reads", [False, True])
def test_appends_are_scan_outputs(agree, appends, reads, tmp_path):
    def body(x, n):
        def step(i, rows, numbers):
            def append():
                row = ops.reshape(ops.list_get(rows, -1) + x, *x.shape) if reads else x * i
                return [ops.list_append(rows, row), ops.list_append(numbers, ops.list_len(numbers) if reads else i)]

            if appends == "sometimes":
                return structure.branch((i % 3).eq(1), append, lambda: [rows, numbers])
            rows, numbers = append()
            return append() if appends == "twice" else [rows, numbers]

        rows, numbers = structure.count_up(n, [ops.list_new(x, item=x.type), ops.list_new(item=INT)], step)
        return [ops.list_stack(rows), numbers]

    agree(body, [(x, n) for x in (GRID, GRID[:0], GRID[:, :0]) for n in (0, 1, 5)])

    def carried_sequences(graph):
        inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        return sum(value.type.HasField("sequence_type") for value in graph.input) + sum(map(carried_sequences, inner))

    assert carried_sequences(onnx.load(tmp_path / "m.onnx").graph) == 0


def test_a_check_fails_the_run_before_the_loop_that_it_guards(export):
    def body(n):
        structure.branch(n > 50, lambda: structure.require(False, KeyError, "far too big") or [], list)
        structure.require(n >= 0, ValueError, "n is ", n)
        return structure.repeat(n.ne(0), [n], lambda left: [left.ne(1), left - 1])

    _, model = export(body, [3])
    assert model(3) == [0]
    for n, message in [(-1, "ValueError: n is {}"), (51, "KeyError: far too big")]:
        with pytest.raises(Exception, match=message):
            model(n)


def test_nesting_is_limited_to_what_protobuf_reads(export):
    def nest(depth):
        def body(n, items, level=0):
            if level == depth:
                return [ops.list_append(items, n)]
            return structure.branch(n > level, lambda: body(n, items, level + 1), lambda: [items])

        return body

    assert export(nest(MAX_NESTING), [1, [1]])[1](99, [1]) == [[1, 99]]
    with pytest.raises(ExportError, match=f"more than {MAX_NESTING} deep"):
        export(nest(MAX_NESTING + 1), [1, [1]])


def test_random_numbers_have_their_distributions(export):
    kinds = {
        "uniform": (1.0, 3.0, 2, 3**-0.5),
        "normal": (1.0, 3.0, 1, 3),
        "exponential": (2.0, 0.0, 0.5, 0.5),
        "bernoulli": (0.2, 0.0, 0.2, 0.4),
        "integer": (-1, 2, 0, (2 / 3) ** 0.5),
    }

    def body(n):
        draws = [
            ops.random(a, b, n, kind=kind, dtype=DType.float32, device="cpu") for kind, (a, b, *_) in kinds.items()
        ]
        order = ops.random(0, 0, n, kind="permutation", dtype=DType.int64, device="cpu")
        return [*draws, ops.bernoulli(ops.full(0.2, n, dtype=DType.float32, device="cpu")), order]

    onnxruntime.set_seed(0)
    *draws, order = export(body, [1])[1](40000)
    for values, (*_, mean, deviation) in zip(draws, [*kinds.values(), kinds["bernoulli"]], strict=True):
        assert np.allclose([values.mean(), values.std()], [mean, deviation], atol=0.03 * deviation)
    assert sorted(order) == list(range(40000)) != list(order)
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03
