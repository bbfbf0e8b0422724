"""First and second derivatives of hand-built graphs, against finite differences."""

import pytest
import torch

from anabranch import autodiff
from anabranch.autodiff.rules import RULES
from anabranch.backends.torch import compile_module
from anabranch.backends.torch.autograd import differentiable
from anabranch.errors import CaptureError
from anabranch.ir import OPS, Builder, DType, TensorType, ops, structure
from anabranch.ir.types import erase
from anabranch.ir.verify import verify
from anabranch.passes import strip_marks
from anabranch.passes.pipeline import optimise

F64 = DType.float64
VECTOR, MATRIX = TensorType(F64, (None,)), TensorType(F64, (None, None))


def build(body, *ranks):
    def main(*params):
        found = body(*params)
        return found if isinstance(found, (list, tuple)) else [found]

    with Builder() as builder:
        structure.function("main", [TensorType(F64, (None,) * rank) for rank in ranks], main)
    return autodiff.expand_gradients(builder.module)


def compile(module):
    verify(module)
    return compile_module(optimise(strip_marks(module)))


def check(body, *shapes, second=True):
    torch.manual_seed(0)
    inputs = [(torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1).requires_grad_() for shape in shapes]
    runner = differentiable(build(body, *map(len, shapes)), [True] * len(inputs), compile)

    def run(*inputs):
        found = [y for result in runner(inputs) for y in (result if isinstance(result, list) else [result])]
        return tuple(y for y in found if y is not None)

    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert not second or torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def total(x):
    return ops.reduce(x, fn="sum", axes=tuple(range(x.rank)))


def ones(y):
    return ops.full(1.0, *y.shape, dtype=F64, device="cpu")


def indices(*values):
    return ops.list_tensor(ops.list_new(*values, item=ops.const(value=0).type), dtype=DType.int64, device="cpu")


def test_every_operation_that_maps_floats_to_floats_has_a_derivative():
    others = """const scalar constant undefined full iota size item random nonzero argsort list_len list_tensor
        eq ne lt le not and or xor shl shr emit check store probe detach write view gather_view contiguous
        overwrite load snapshot as_strided arranged has_order stride
        requires_grad batch_call gradient if loop call checkpoint"""
    missing = [name for name, op in OPS.items() if op not in RULES and op.decomposition is None]
    assert sorted(missing) == sorted(others.split())


UNARY = """exp expm1 log log1p log2 sqrt rsqrt sigmoid sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc
    lgamma floor neg abs relu silu gelu_slope clone watch""".split()
HOW = {"wrap": True, "error": "IndexError"}


def test_unary():
    def body(x):
        special = [
            ops.acosh(x + 1),
            ops.lgamma(x - 3),
            ops.relu(x - 0.5),
            abs(x - 0.5),
            x**2.0,
            x**-1.5,
            x**1.0,
            x**0.0,
        ]
        return [OPS[name](x) for name in UNARY] + special + [ops.gelu(x, approximate=flag) for flag in (False, True)]

    check(body, (5,))


@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((2, 1), (1, 3)), ((3,), (2, 3)), ((2, 3), ())])
def test_binary_with_broadcasting_known_only_at_run_time(shapes):
    names = "add sub mul div mod fmod floordiv pow minimum maximum atan2 copysign".split()
    check(lambda a, b: [OPS[name](a, b) for name in names] + [ops.where(a < b, a, b * b)], *shapes)


def test_views_and_their_chains():
    def body(x):
        window = ops.slice_(ops.permute(x, dims=(2, 0, 1)), 1, 2, 2, 0, 2, 1, axes=(0, 2))
        chain = ops.slice_(ops.unsqueeze(ops.select(window, -1, axis=1), axis=1), 1, 1, 1, axes=(0,))
        flat = ops.reshape(x, ops.product(x.shape))
        wide = ops.expand(ops.unsqueeze(flat, axis=1), 2, flat.size(0), 3)
        both = ops.concat(ops.flip(x, axes=(1,)), x * x, axis=2)
        return [ops.sin(y) for y in (chain, wide, both, ops.sum_to(x, 1, x.size(1), 1), ops.select(x, 1, axis=0))]

    check(body, (2, 3, 4))


@pytest.mark.parametrize("combine", ["set", "add", "mul", "maximum", "minimum"])
def test_index_put(combine):
    places = (0, -1) if combine == "set" else (2, 0, 2)

    def body(base, value):
        return ops.sin(ops.index_put(base, value, indices(*places), combine=combine, **HOW))

    check(body, (4, 2), (len(places), 1))


def test_index_and_update():
    def body(x, v):
        updated = [ops.update(x * x, v, 1, 2, 1, axes=(0,), combine=combine) for combine in ("set", "add")]
        return [ops.sin(y) for y in (*updated, ops.index(x, indices(1, 1, -1), indices(0), **HOW))]

    check(body, (4, 2), (1, 2))


def test_reductions_and_scans():
    def body(x):
        folds = [ops.reduce(x, fn=fn, axes=axes) for fn in ("sum", "prod", "max", "min") for axes in ((1,), (2, 0))]
        scans = [ops.scan(x, fn=fn, axis=1) for fn in ("sum", "prod", "max", "min")]
        return [ops.sin(y) for y in (*folds, *scans, ops.arg_reduce(x, fn="min", axis=1)[0])]

    check(body, (2, 3, 2))


def test_products_with_zeros():
    x = torch.tensor([[2.0, 0.0, 3.0, 0.0], [0.0, 2.0, 3.0, 4.0]], dtype=torch.float64, requires_grad=True)
    module = build(lambda x: [ops.scan(x, fn="prod", axis=1), ops.reduce(x, fn="prod", axes=(1,))], 2)
    runner = differentiable(module, [True], compile)
    assert torch.autograd.gradcheck(lambda x: tuple(runner([x])), [x])
    assert torch.autograd.gradgradcheck(lambda x: tuple(runner([x])), [x])


@pytest.mark.parametrize("shapes", [((2, 3), (3, 4)), ((2, 2, 3), (3, 4)), ((2, 3), (2, 3, 1)), ((1, 2, 3), (4, 3, 2))])
def test_matmul(shapes):
    check(ops.matmul, *shapes)


def test_composites():
    def body(x, w, b):
        scores = [ops.softmax(x, axis=1, log=log) for log in (False, True)]
        normal = [ops.layer_norm(x, *affine, eps=1e-3) for affine in ((), (b, b * b))]
        attended = [ops.attention(x, x * x, ops.sin(x), 0.7, causal=True), ops.attention(x, x, x, 0.7, w, causal=False)]
        pooled = ops.max_pool(x, kernel=(2,), stride=(1,), padding=(1,), dilation=(1,))
        return [*scores, *normal, *attended, pooled, ops.logsumexp(x, axis=0), ops.linear(x, w, b), ops.linear(b, w)]

    check(body, (2, 3, 3), (3, 3), (3,))


@pytest.mark.parametrize(
    "x, w, stride, padding, dilation, groups",
    [
        ((2, 3, 7), (2, 3, 3), (1,), (0,), (1,), 1),
        ((2, 4, 8), (6, 2, 2), (3,), (4,), (2,), 2),
        ((3, 2, 6, 5), (4, 1, 3, 2), (2, 1), (1, 0), (1, 2), 2),
    ],
)
def test_convolution(x, w, stride, padding, dilation, groups):
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    check(lambda x, w, b: ops.sin(ops.conv(x, w, b, **geometry)), x, w, w[:1])


def test_a_loop_reads_and_writes_rows_and_collects_a_weight_gradient():
    def body(x, w):
        def step(t, out, h):
            h = ops.tanh(ops.linear(h, w) * ops.select(out, t - 1, axis=0) + ops.select(x, t, axis=0))
            return [ops.update(out, ops.unsqueeze(h, axis=0), t, 1, 1, axes=(0,), combine="set"), h]

        return structure.count_up(x.size(0), [ops.cos(x), ops.select(x, 0, axis=0)], step)

    check(body, (4, 3), (3, 3))


def test_nested_loops_and_branches_with_carried_values_that_swap_and_grow():
    def body(x, w):
        def inner(j, a, b):
            sides = lambda: [ops.sin(ops.matmul(b, w)), a], lambda: [a * b, x]
            return structure.branch((j % 2).eq(0), *sides)

        def outer(i, a, b, grown):
            a, b = structure.count_up(i, [a, b], inner)
            return [b, a, ops.concat(grown * 0.9, ops.sin(a), axis=0)]

        return structure.count_up(4, [x, ops.cos(x), x], outer)[1:]

    check(body, (2, 3), (3, 3))


def test_a_slot_that_starts_undefined():
    def body(x):
        def step(i, h, slot):
            return [ops.sin(h) * x, *structure.branch(i.eq(2), lambda: [ops.exp(h)], lambda: [slot])]

        h, slot = structure.count_up(x.size(0), [x, ops.undefined(type=VECTOR)], step)
        return structure.branch(x.size(0) > 2, lambda: [slot * slot], lambda: [h])

    check(body, (4,))
    check(body, (2,))


def test_a_side_whose_size_would_fail_later():
    def body(x):
        def sized(count):
            return [ops.sin(ops.slice_(x, 0, count, 1, axes=(0,)))]

        (y,) = structure.branch(x.size(0) > 2, lambda: sized(3), lambda: sized(2))
        return ops.linear(y, ops.full(0.5, 1, 3, dtype=F64, device="cpu"))

    check(body, (4,))


def test_lists():
    def body(x):
        def step(i, items):
            return [ops.list_append(items, ops.sin(ops.list_get(items, -1)) * ops.list_get(items, i // 2))]

        (items,) = structure.count_up(4, [ops.list_new(x, x * x, item=VECTOR)], step)
        changed = ops.list_insert(ops.list_delete(ops.list_set(items, 1, ops.exp(x)), -2), -1, ops.cos(x))
        joined = ops.list_concat(ops.list_slice(changed, 4, 3, -2), ops.list_insert(changed, 99, x))
        nested = ops.list_append(ops.list_new(items, item=joined.type), joined)
        longer = ops.list_append(ops.list_get(nested, 1), ops.concat(x, x, axis=0))
        return [ops.sin(ops.list_stack(items)), ops.sin(ops.list_cat(longer, axis=0)), changed]

    check(body, (3,))


def recurse(name, op):
    def node(depth, x, w):
        def deeper():
            def step(i, h):
                return [ops.sin(h + op(depth - 1, h, w, callee=name, results=(VECTOR,))[0])]

            return structure.count_up(2, [ops.linear(x, w)], step)

        return structure.branch(depth > 0, deeper, lambda: [x * x])

    structure.function(name, [erase(ops.const(value=0).type), VECTOR, MATRIX], node)


@pytest.mark.parametrize("inner, outer", [(ops.call, ops.call), (ops.call, ops.checkpoint), (ops.checkpoint, ops.call)])
def test_recursion_inside_a_loop_inside_recursion(inner, outer):
    def body(x, w):
        recurse("node", inner)
        (plain,) = outer(1, ones(x), ones(w), callee="node", results=(VECTOR,))
        (first,) = outer(2, x * plain, w, callee="node", results=(VECTOR,))
        return outer(1, first, ones(w), callee="node", results=(VECTOR,))

    check(body, (2,), (2, 2))


def test_opaque_calls():
    def body(x):
        function = lambda x, items: [torch.digamma(x) * items[0], x.argmax(), [item.cumsum(0) for item in items]]
        items = ops.list_new(x * x, ops.sin(x), item=VECTOR)
        results = VECTOR, TensorType(DType.int64, ()), items.type
        y, _, sums = ops.opaque(x, items, name="f", function=function, results=results, effect=False)
        return [y, ops.list_get(sums, 1) * y]

    check(body, (3,))


def test_a_gradient_inside_a_loop_is_differentiated_again():
    def body(x, w):
        def step(i, x):
            (y,) = structure.count_up(i, [x], lambda j, h: [ops.sin(ops.linear(h, w))])
            (g,) = ops.gradient(total(y * y), ones(total(y)), x, outputs=1)
            return [x - 0.1 * g]

        return structure.count_up(3, [x], step)

    check(body, (2,), (2, 2))


def run(body, x):
    return compile(build(body, 1))([torch.tensor(x, dtype=torch.float64)])[0].tolist()


def test_nested_gradients_of_a_loop():
    def body(x):
        y = structure.count_up(3, [x], lambda i, h: [h * x])[0]
        for _ in range(3):
            (y,) = ops.gradient(y, ones(y), x, outputs=1)
        return y

    assert run(body, [2.0, 3.0]) == [48.0, 72.0]


def test_a_gradient_whose_input_is_in_an_enclosing_region():
    def body(x):
        (y,) = structure.count_up(2, [x], lambda i, h: [h * x])
        return structure.count_up(2, [x], lambda i, acc: [acc + ops.gradient(y * 2, ones(y), x, outputs=1)[0]])

    assert run(body, [2.0]) == [2.0 + 2 * 24.0]


def test_a_gradient_whose_input_and_output_left_a_branch_together():
    def body(x):
        def then():
            variable = ops.watch(ops.detach(x))
            return [variable, variable * variable]

        variable, y = structure.branch(x.size(0) > 1, then, lambda: [x, ones(x)])
        return ops.gradient(y + variable, ones(y), variable, outputs=1)

    assert run(body, [2.0, 3.0]) == [5.0, 7.0]
    assert run(body, [2.0]) == [1.0]


def test_a_gradient_goes_through_earlier_iterations():
    def body(x):
        def step(i, h, found):
            (inner,) = structure.count_up(1, [h], lambda j, h: [h * x])
            return [inner, found + ops.detach(ops.gradient(inner, ones(h), x, outputs=1)[0])]

        return structure.count_up(3, [x, x * 0], step)[1]

    assert run(body, [2.0, 3.0]) == [2 * x + 3 * x**2 + 4 * x**3 for x in (2.0, 3.0)]


def test_a_gradient_of_its_own_earlier_results_is_refused():
    def body(x):
        return structure.count_up(3, [x], lambda i, h: ops.gradient(h * h, ones(h), x, outputs=1))

    with pytest.raises(CaptureError, match="earlier iteration"):
        build(body, 1)


def test_views_of_invariants_in_nested_loops():
    def body(x, w):
        def inner(i, j, h):
            row = ops.select(ops.reshape(x, x.size(0) // 2, 2), i + j, axis=0)
            turned = ops.permute(w, dims=(1, 0))
            return [ops.sin(ops.matmul(ops.matmul(w, h), turned) + row * ops.select(turned, j, axis=0))]

        return structure.count_up(2, [w], lambda i, h: structure.count_up(2, [h], lambda j, h: inner(i, j, h)))

    check(body, (6,), (2, 2))


def test_a_product_of_many_rows_in_a_loop():
    check(lambda x, w: structure.count_up(2, [x], lambda i, h: [ops.sin(ops.linear(h, w))]), (70, 2), (2, 2))
