"""Each optimisation does its job, keeps the module well formed, and changes no result, effect or failure."""

import math

import pytest
import torch

import anabranch as ab
from anabranch.backends.torch import compile_module
from anabranch.execution import Executable
from anabranch.ir import BOOL, INT, Builder, DType, TensorType, ops, structure
from anabranch.ir.verify import verify
from anabranch.passes import optimise, specialise, strip_marks
from anabranch.passes.dead import remove_dead_code
from anabranch.passes.pipeline import STEPS
from anabranch.passes.simplify import Simplifier

VECTOR, MATRIX = TensorType(DType.float32, (None,)), TensorType(DType.float32, (None, None))


def outcome(module, inputs):
    stored = []
    try:
        return compile_module(strip_marks(module))(inputs, stored.append)
    except Exception as error:
        return [hash(type(error)), stored]


def optimised(params, body, *calls):
    with Builder() as builder:
        structure.function("main", params, body)
    module, text = builder.module, str(builder.module)
    for step in (remove_dead_code, *STEPS):
        changed = Simplifier(module).run()
        step(changed)
        verify(changed)
    result = optimise(module)
    verify(result, pure=True)
    assert str(module) == text
    for inputs in calls:
        torch.testing.assert_close(outcome(result, inputs), outcome(module, inputs), equal_nan=True)
    return result


def names(owner):
    return [node.op.name for node in owner.walk() if node.op not in (ops.const, ops.scalar, ops.size, ops.full)]


def test_identities_keep_signed_zeros():
    x = torch.tensor([-0.0, math.nan, 3.0])
    module = optimised([VECTOR], lambda x: [-(-x) * 1 / 1 - 0, x + 0, x * 0, x**2], [x])
    assert names(module) == ["add", "mul", "mul"]
    assert [y[0].signbit().item() for y in outcome(module, [x])] == [True, False, True, False]


def test_a_choice_between_twins_goes_unless_it_broadcasts():
    calls = [[torch.rand(1), torch.rand(3)]]
    module = optimised([VECTOR, VECTOR], lambda x, y: [ops.where(x < 1, x, x), ops.where(y < 1, x, x)], *calls)
    assert names(module) == ["lt", "where"]


def test_view_chains_fold():
    def body(x):
        y = ops.permute(ops.permute(x, dims=(1, 0)), dims=(1, 0))
        return [ops.reshape(ops.reshape(y, ops.product(x.shape)), *x.shape)]

    assert names(optimised([MATRIX], body, [torch.rand(2, 3)])) == []


def test_common_subexpressions_but_no_variables_or_draws():
    def body(x):
        draws = [ops.random(0.0, 1.0, kind="normal", dtype=DType.float32, device="cpu") for _ in "ab"]
        return [ops.exp(x) + ops.exp(x), ops.watch(x), ops.watch(x), *draws]

    assert sorted(names(optimised([VECTOR], body))) == ["add", "exp", "random", "random", "watch", "watch"]


def test_a_size_keeps_no_tensor_alive():
    module = optimised([VECTOR], lambda x: [ops.size(ops.concat(ops.exp(x), x, axis=0), axis=0)], [torch.ones(3)])
    assert names(module) == []


def test_dead_code_goes_but_checks_stay():
    def body(x, at):
        ops.select(x, at, axis=0), ops.exp(x)
        return structure.count_up(at, [x, x, x], lambda i, a, b, c: [a + b, b, c * 2])[:1]

    module = optimised([VECTOR, INT], body, [torch.ones(3), 2], [torch.ones(3), 3])
    assert names(module) == ["select", "loop", "add"]
    assert len(module.main.nodes[-1].results) == 2


def test_only_observable_stores_stay():
    def body(x, at):
        ops.store(x + 1, result=0)
        ops.store(x + 2, result=0)
        y = ops.select(x, at, axis=0) + x
        ops.store(y, result=0)
        return [y]

    assert names(optimised([VECTOR, INT], body, [torch.ones(1), 0], [torch.ones(1), 1])).count("store") == 1


def test_branches_on_one_flag_merge():
    def body(x, flag):
        y, done = structure.branch(flag, lambda: [ops.exp(x), False], lambda: [ops.sin(x), True])
        return structure.branch(done, lambda: [ops.cos(y)], lambda: structure.branch(flag, lambda: [-y], lambda: [x]))

    module = optimised([VECTOR, BOOL], body, [torch.ones(1), True], [torch.ones(1), False])
    assert names(module) == ["if", "exp", "neg", "sin", "cos"]


def test_invariants_leave_the_loop_under_its_condition():
    def body(x, w, count):
        return structure.count_up(count, [x], lambda i, y: [y + ops.select(ops.exp(w), 2, axis=0) * 2])

    x = torch.ones(2)
    module = optimised([VECTOR, VECTOR, INT], body, [x, None, 0], [x, x, 0], [x, x, 1], [x, torch.ones(3), 2])
    assert names(next(node for node in module.walk() if node.op is ops.loop)) == ["loop", "add"]


def test_nothing_unsafe_moves_past_a_check():
    def body(x, w, count):
        def step(i, y):
            structure.require(i > 0, KeyError, "w is undefined")
            return [y + ops.exp(w)]

        return structure.count_up(count, [x], step)

    module = optimised([VECTOR, VECTOR, INT], body, [torch.ones(1), None, 1])
    with pytest.raises(KeyError):
        compile_module(module)([torch.ones(1), None, 1])


def test_specialise_decides_what_the_sizes_decide():
    module = optimised([VECTOR], lambda x: structure.branch(x.size(0) > 2, lambda: [ops.exp(x)], lambda: [-x]))
    assert names(specialise(module, [VECTOR.with_shape([3])])) == ["exp"]


def test_a_function_loses_the_parameters_that_bring_nothing():
    def call(*arguments):
        return ops.call(*arguments, callee="walk", results=(VECTOR,))[0]

    def walk(x, depth, unread, step, sign):
        deeper = lambda: [call(x * 2, depth - step, unread, step, -sign)]
        return structure.branch(depth > 0, deeper, lambda: [x * ops.full(sign, dtype=DType.float32, device="cpu")])

    def body(x, depth):
        structure.function("walk", [VECTOR, INT, VECTOR, INT, INT], walk)
        return [call(x, depth, ops.exp(x), 2, 1), call(x, 3, x, 2, 1)]

    module = optimised([VECTOR, INT], body, *([torch.randn(3), depth] for depth in (0, 1, 4)))
    assert len(module.functions["walk"].params) == 3 and "exp" not in names(module)


def test_a_window_is_not_assigned_to_itself():
    def step(x, i: int):
        y = x * 2
        y[i] += 1
        y[1:, -1] *= 3
        y[i] = y[i - 1]
        y[:, 0] = y[0].clone()
        y[:2, :2] = y[:2, :2].clone().T
        return y

    program = ab.capture(step, torch.randn(4, 4), 2)
    assert names(Executable(program.module).module).count("update") == 5
    for i in (0, 2, -1):
        x = torch.randn(4, 4)
        torch.testing.assert_close(program(x, i), step(x, i))
    with pytest.raises(IndexError):
        program(x, 4)
