"""Control flow, effects, failures, memory and threads."""

import _thread
import ctypes
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from native.graphs import agree, assert_same, build, counter, outcome

from anabranch import settings
from anabranch.backends import native, timeline
from anabranch.backends.native import loops
from anabranch.backends.native.build import link
from anabranch.backends.native.host.tiers import CALLS_BEFORE_SPECIALISING
from anabranch.errors import InputError
from anabranch.ir import BOOL, INT, Builder, DType, Location, Region, TensorType, current, ops, sizes, structure
from anabranch.ir.interface import patterns
from anabranch.passes import specialisation
from anabranch.schedule import hands_off_everything

VECTOR = TensorType(DType.float32, (None,))


@pytest.fixture
def two_threads():
    settings.set_num_threads(2)
    yield
    settings.chosen_threads = None


def put(x, at, value):
    return ops.update(x, ops.unsqueeze(value, axis=0), at, 1, 1, axes=(0,), combine="set")


def total(x):
    return ops.reduce(x, fn="sum", axes=tuple(range(x.rank)))


def test_values_pass_through_branches_and_loops():
    def body(x, n):
        def step(i, a, b, items):
            (a,) = structure.branch(ops.item(total(a)) > 3.0, lambda: [a * 0.5], lambda: [ops.concat(a, x, axis=0)])
            return [b, a, ops.list_append(items, ops.slice_(a, 0, 1, 1, axes=(0,)))]

        maybe = structure.branch(n > 2, lambda: [x + 1, ops.list_new(n, item=INT)], lambda: [None, None])
        return [*structure.count_up(n, [x, x * 2, ops.list_new(item=VECTOR)], step), *maybe]

    runner = agree(body, [torch.rand(3), 9], [torch.rand(40), 3], [torch.rand(0), 4])
    assert runner([torch.ones(2), 0])[2:] == [[], None, None]


def test_a_steady_loop_neither_copies_nor_allocates():
    def body(x, n):
        def step(i, y, grown, stack):
            old = ops.select(y, i % 7, axis=0)
            y = ops.update(y, ops.unsqueeze(old + 1, axis=0), (i + 1) % 7, 1, 1, axes=(0,), combine="set")
            ops.store(y, result=0)
            stack = ops.list_append(stack, old)
            ops.store(stack, result=2)
            return [y, ops.concat(grown, ops.slice_(old, 0, 1, 1, axes=(0,)), axis=0), ops.list_delete(stack, -1)]

        return structure.count_up(n, [x, ops.select(x, 0, axis=0), ops.list_new(item=VECTOR)], step)

    runner = agree(body, [torch.rand(7, 5), 30], specialised=False)
    tall = torch.zeros(2_000_000, 4)  # A copy of this for each trip would take many minutes.
    before = counter("ab_system_allocations")
    assert runner([tall, 200_000])[1].shape == (200_004,)
    assert counter("ab_system_allocations") - before < 100


def test_a_failure_commits_what_came_before(capsys):
    def body(x, n):
        def step(i, y):
            y = put(y, i, total(y))
            ops.store(y, result=0)
            text = patterns.Text((patterns.Formatted(patterns.Leaf(0)), patterns.Const("\n")))
            ops.emit(y * 1, channel="stdout", message=text)
            structure.require(i < 1, KeyError, "trip ", i, " of ", y)
            return [y]

        return structure.count_up(n, [x], step)

    runner, commits, before = native.compile_module(build(body, torch.ones(1), 1)), [], counter("ab_live_blocks")
    with pytest.raises(KeyError, match=r"trip 1 of tensor\(\[2., 3.\]\)"):
        runner([torch.ones(2), 5], commits.append)
    assert capsys.readouterr().out == "tensor([2., 1.])\ntensor([2., 3.])\n"
    assert_same(commits, [{0: torch.tensor([2.0, 3.0])}])
    assert counter("ab_live_blocks") == before


def test_probes_and_opaque_calls():
    def halve(x):
        return [x[: len(x) // 2] / (1 // len(x) + 1), [x.sum().item()]]

    def body(x, at):
        results = (VECTOR, ops.list_new(item=ops.const(value=0.0).type).type)
        with current().inside(Region()) as region:
            half, _ = ops.opaque(x + 1, name="halve", function=halve, results=results, effect=False)
            structure.require(at.ne(9), ValueError, "nine: ", half)
            ops.select(half, at, axis=0)
        return [
            structure.attempt(region),
            *ops.opaque(
                ops.concat(x, ops.full(1, 1, dtype=x.dtype, device="cpu"), axis=0),
                name="halve",
                function=halve,
                results=results,
                effect=True,
            ),
        ]

    x = torch.rand(6)
    agree(body, [x, 1], [x, 5], [x, 9], [x[:0], 0], specialised=False)


def test_an_opaque_result_of_another_type_is_an_error():
    lying = lambda x: ops.opaque(x, name="liar", function=lambda x: [x.bool()], results=(VECTOR,), effect=False)
    with pytest.raises(RuntimeError, match="liar gave a torch.bool"):
        native.compile_module(build(lying, torch.ones(1)))([torch.ones(9)])


def test_deep_recursion_is_an_error_on_any_stack(monkeypatch):
    def descend(x, n):
        deeper = lambda: [ops.call(x + 1, n - 1, callee="*/ down", results=(VECTOR,))[0] * 1]
        return structure.branch(n > 0, deeper, lambda: [x])

    with Builder() as builder:
        for name in ("*/ down", "main"):
            structure.function(name, [VECTOR, INT], descend)
    runner, before = native.compile_module(builder.module), counter("ab_live_blocks")
    assert runner([torch.zeros(2), 500])[0].tolist() == [500, 500]
    assert outcome(runner, [torch.zeros(2), 10**9]) is RecursionError
    limit, size = sys.getrecursionlimit(), threading.stack_size(256 << 10)
    sys.setrecursionlimit(10**9)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(outcome, runner, [torch.zeros(2), 10**12]).result() is RecursionError
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(size)
    assert counter("ab_live_blocks") == before


def towers(x, *limits):
    """Independent loops. One with a negative limit never ends, and one beyond the rows of `x` fails."""

    def tower(limit):
        def step(t, state):
            row = ops.select(x, ops.apply("where", limit < 0, 0, t), axis=0)
            return [
                ops.apply("ne", t + 1, limit),
                t + 1,
                ops.tanh(ops.softmax(state + row, axis=0, log=False) * ops.exp(row)),
            ]

        return structure.repeat(True, [0, ops.select(x, 0, axis=0)], step)[1]

    return [tower(limit) for limit in limits]


@pytest.fixture(scope="module")
def parallel_towers():
    with Builder() as builder:
        structure.function("main", [TensorType(DType.float32, (None, 2000)), INT, INT, INT], towers)
    runner = native.compile_module(builder.module)
    runner._count = lambda *_: None
    return runner


def test_tasks_give_the_serial_result_and_the_first_error(parallel_towers, two_threads):
    x, before = torch.randn(50, 2000), counter("ab_live_blocks")
    assert parallel_towers.schedule.count(": loop") == 3
    threaded = parallel_towers([x, 50, 40, 30])
    with pytest.raises(IndexError, match="index 50"):
        parallel_towers([x, 60, -1, -1])
    with pytest.raises(IndexError):
        parallel_towers([x, 3, 99, 70])
    settings.set_num_threads(1)
    assert all(map(torch.equal, threaded, parallel_towers([x, 50, 40, 30])))
    assert counter("ab_live_blocks") == before


@pytest.mark.parametrize("limits", [(-1, -1, -1), (1, 1, -1), (1, -1, 1)])
def test_an_endless_loop_can_be_interrupted(parallel_towers, two_threads, limits):
    before, timer = counter("ab_live_blocks"), threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        parallel_towers([torch.ones(2, 2000), *limits])
    assert counter("ab_live_blocks") == before


def test_many_threads_and_a_forked_process(parallel_towers, two_threads):
    inputs = [torch.randn(50, 2000), 50, 40, 30]
    expected = [x.tolist() for x in parallel_towers(inputs)]
    agrees = lambda _=None: [x.tolist() for x in parallel_towers(inputs)] == expected
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(16)))
    if not (child := os.fork()):
        os._exit(0 if agrees() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_static_sizes_are_checked(parallel_towers):
    with pytest.raises(InputError):
        parallel_towers([torch.ones(2, 3), 1, 1, 1])


def test_a_split_kernel_does_not_depend_on_the_threads(two_threads):
    x = torch.randn(700, 1001)
    runner = agree(lambda x: [y := ops.tanh(x), total(y), ops.softmax(x, axis=1, log=True)], [x], specialised=False)
    threaded = runner([x])
    settings.set_num_threads(1)
    assert all(map(torch.equal, threaded, runner([x])))


def test_only_sizes_that_keep_coming_are_specialised():
    runner = native.compile_module(build(lambda x: [x * 2], torch.ones(1)), arrays="numpy")
    for size in [*range(20), *[5] * CALLS_BEFORE_SPECIALISING, 6]:
        assert runner.versions == 0 or size in (5, 6)
        x = np.arange(2 * size, dtype=np.float32)[::2]
        assert np.array_equal(runner([x])[0], x * 2)
    assert runner.versions == 1


def test_a_held_list_outlives_its_inputs():
    make = native.compile_module(
        build(lambda x: [ops.list_new(ops.select(x, 1, axis=0), item=VECTOR)], torch.ones(2, 2))
    )
    use = native.compile_module(
        build(lambda items: [ops.list_get(items, 0), ops.list_delete(items, 0)], [torch.ones(1)])
    )
    before = counter("ab_live_blocks")
    (held,) = make.hold(0)([torch.full((2, 100_000), 3.0)])
    for _ in range(2):
        item, rest = use([held])
        assert item.eq(3).all() and rest == []
    del held
    assert counter("ab_live_blocks") == before


def kernels(body, *types):
    with Builder() as builder:
        structure.function("main", types, body)
    program = native.generate(builder.module).program
    return len(program.procedures), sum(isinstance(each, loops.Launch) for each in program.functions[loops.MAIN])


def test_what_fuses():
    matrix = TensorType(DType.float32, (30, 200))
    assert kernels(lambda x: [ops.softmax(x * 2, axis=1, log=False)], matrix) == (1, 1)
    assert kernels(lambda x: [ops.logsumexp(x, axis=0) + 1], matrix) == (1, 1)
    assert kernels(lambda x, y: [z := ops.exp(x + y), z * z, total(z)], matrix, matrix) == (1, 1)

    def layers(x):
        for depth in range(30):
            x = ops.layer_norm(ops.flip(x, axes=(0,)) * (depth + 0.5), eps=1e-5)
            ops.store(x, result=0)
        return [x]

    assert kernels(layers, matrix) == (1, 30)


def test_a_profile_names_source_lines(monkeypatch):
    def body(x):
        current().location = Location("a */ b.py", 7)
        return [ops.exp(x)]

    runner = native.compile_module(build(body, torch.ones(1)))
    monkeypatch.setattr(timeline, "spans", [])
    assert runner([torch.ones(9)])[0][0].item() == pytest.approx(math.e)
    assert [(span.kind, span.locations[0].line) for span in timeline.spans] == [("kernel", 7)]


def test_a_cache_grows_in_place_along_an_inner_axis():
    def body(x, n):
        def step(i, cache, sums):
            last = ops.slice_(cache, cache.size(1) - 1, 1, 1, axes=(1,))
            longer = ops.concat(cache, last + 1, axis=1)
            return [longer, sums + ops.reduce(ops.select(longer, i, axis=1), fn="sum", axes=(0,))]

        return structure.count_up(n, [x, ops.reduce(x, fn="sum", axes=(0, 1))], step)

    x = torch.rand(3, 2, 4)
    runner = agree(body, [x, 20], [x, 0], [x[:1], 9], [x[:0], 3])
    assert runner([torch.zeros(4, 1, 8), 300_000])[0][3, -1, 7] == 300_000  # Hours, with a copy for each trip.


def test_a_stencil_and_a_recurrence_with_known_sizes():
    def body(plate, weight, n):
        def step(i, plate, state):
            part = lambda row, column: ops.slice_(plate, row, 38, 1, column, 48, 1, axes=(0, 1))
            inner = (part(0, 1) + part(2, 1) + part(1, 0) + part(1, 2)) * 0.25
            state = ops.tanh(ops.linear(state, weight)) + ops.reduce(abs(inner - part(1, 1)), fn="max", axes=(0, 1))
            return [ops.update(plate, inner, 1, 38, 1, 1, 48, 1, axes=(0, 1), combine="set"), state]

        return structure.count_up(n, [plate, ops.select(plate, 0, axis=0)], step)

    agree(body, [torch.rand(40, 50), torch.randn(50, 50) / 9, 3])


def test_an_item_of_a_list_is_updated_in_place():
    def body(x, n):
        def step(i, items):
            at = i % 2
            return [ops.list_set(items, at, put(ops.list_get(items, at), i % 5, ops.like(x, i)))]

        start = ops.list_new(x + 1, x * 2, item=VECTOR)
        return [*structure.count_up(n, [start], step), start]

    runner = agree(body, [torch.rand(6), 9], [torch.rand(4), 9], specialised=False)
    assert runner([torch.zeros(2_000_000), 1_000_000])[0][1][4] == 999_999  # Many minutes, with a copy for each trip.


def test_an_int_that_becomes_a_size_is_specialised_and_guarded():
    runner = native.compile_module(build(lambda n, k: [ops.iota(n, device="cpu") * k], 1, 1))
    for n, k in [*((3, k) for k in range(CALLS_BEFORE_SPECIALISING + 1)), (4, 2)]:
        assert runner([n, k])[0].tolist() == [k * i for i in range(n)]
    assert runner.versions == 1 and outcome(runner, [-3, 1]) is RuntimeError


def test_sizes_reach_into_recursion_unless_they_change():
    def descend(x, y, weight, n):
        def deeper():
            grown = ops.concat(y, x, axis=0)
            same, longer = ops.call(ops.linear(x, weight), grown, weight, n - 1, callee="down", results=(VECTOR,) * 2)
            return [ops.tanh(same), ops.concat(longer, same, axis=0)]

        return structure.branch(n > 0, deeper, lambda: [x, ops.slice_(y, 0, 2, 1, axes=(0,))])

    def main(x, n):
        weight = ops.constant(value=fixed, dtype=x.dtype, device="cpu")
        return ops.call(x, x, weight, n, callee="down", results=(VECTOR,) * 2)

    fixed, x = (torch.randn(20, 20) / 5).numpy(), torch.randn(20)
    with Builder() as builder:
        structure.function("down", [VECTOR, VECTOR, TensorType(DType.float32, (20, 20)), INT], descend)
        structure.function("main", [VECTOR, INT], main)
    runner = native.compile_module(builder.module)
    general = runner([x, 3])
    runner.specialise([x, 3])
    assert_same(runner([x, 3]), general)
    down = specialisation.specialise(builder.module, [TensorType(DType.float32, (20,)), INT]).functions["down"]
    assert [value.type.shape == (20,) for value in (*down.params[:2], *down.results)] == [True, False, True, False]


def test_a_large_result_is_handed_over_once():
    runner = native.compile_module(build(lambda x: [x + 1, twice := x * 2, twice], torch.ones(1)))
    before, x = counter("ab_live_blocks"), torch.ones(1 << 19)
    once, first, second = runner([x])
    assert counter("ab_live_blocks") == before + 1
    runner([x * 5])
    first += 1
    assert once.eq(2).all() and second.eq(2).all()
    del once
    assert counter("ab_live_blocks") == before


def test_no_task_passes_the_check_that_keeps_it_from_an_undefined_value(monkeypatch):
    def body(x, flag):
        (maybe,) = structure.branch(flag, lambda: [x + 1], lambda: [None])
        structure.require(flag, UnboundLocalError, "maybe")
        return [ops.exp(maybe), ops.tanh(x)]

    monkeypatch.setenv("ANABRANCH_HAND_OFF", "1")
    with Builder() as builder:
        structure.function("main", [TensorType(DType.float32, (99,)), BOOL], body)
    runner, pool = native.compile_module(builder.module), link.load_shared("thread_pool.c")
    try:
        for seed in range(1, 30):
            pool.ab_set_test_mode(1, ctypes.c_uint64(seed))
            assert outcome(runner, [torch.ones(99), False]) is UnboundLocalError
    finally:
        monkeypatch.undo()
        pool.ab_set_test_mode(hands_off_everything(), ctypes.c_uint64(0))


def test_sizes_that_never_change_get_a_version_while_others_do():
    runner = native.compile_module(build(lambda x: [ops.reduce(x * x, fn="sum", axes=(1,))], torch.rand(2, 2)))
    runner._build_time = 0.0
    for shape in [*((rows, 3) for rows in range(20)), (7, 5), *[(50, 3)] * 5, (51, 3)]:
        x = torch.rand(shape)
        torch.testing.assert_close(runner([x])[0], (x * x).sum(1))
    partial = runner._versions[1].module.main.params[0].type.shape
    assert not isinstance(partial[0], int) and partial[1] == 3
    assert runner.versions == 1, "sizes that then repeat get their own"


def test_baseline_code_is_replaced_once_even_if_no_size_stays(monkeypatch):
    tiers, load = [], link.load
    monkeypatch.setattr(link, "load", lambda units, **rest: tiers.append(units[0].is_baseline) or load(units, **rest))
    runner = native.compile_module(build(lambda x: [x * x], torch.rand(2)))
    for size in range(40):
        runner._build_time = 0.0
        x = torch.rand(size)
        torch.testing.assert_close(runner([x])[0], x * x)
    assert tiers == [True, False] and runner.versions == 0


def test_hints_reach_the_sizes_of_inputs_and_guide_the_plan():
    def vector_loops(*shape):
        module = build(lambda x, y: [ops.exp(ops.unsqueeze(x, axis=1) + y)], torch.ones(1), torch.ones(1))
        for param, size in zip(module.main.params, shape, strict=True):
            sizes.set_hint(param.type.shape[0], size)
        (procedure,) = native.generate(module).program.procedures
        return [each.plan.vectorise for each in loops.walk(procedure.body) if isinstance(each, loops.For)][:2]

    assert vector_loops(1000, 2) == [True, False] and vector_loops(2, 1000) == [False, True]
