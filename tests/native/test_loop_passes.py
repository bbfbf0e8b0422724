"""Each pass over the loop IR by itself: statements in, text out. No C is made."""

import textwrap

import pytest

from anabranch.backends.native import loops
from anabranch.backends.native.loops import (
    Assign,
    Buffer,
    Call,
    Check,
    Data,
    Enter,
    Expr,
    Fold,
    If,
    Induction,
    Kernel,
    Let,
    Own,
    Pointer,
    Return,
    Store,
    Take,
    Var,
    While,
    apply,
    routines,
)
from anabranch.backends.native.loops.expressions import axis, const, from_size, load, natural, position
from anabranch.backends.native.loops.printer import block_text, procedure_text
from anabranch.backends.native.loops.verify import InvalidLoopIR, verify
from anabranch.backends.native.target import Target
from anabranch.backends.native.transforms.bounds import eliminate_checks
from anabranch.backends.native.transforms.dead_stores import remove_dead_stores
from anabranch.backends.native.transforms.forward_stores import forward_stores
from anabranch.backends.native.transforms.fuse import fuse
from anabranch.backends.native.transforms.liveness import place_on_stack, release_buffers
from anabranch.backends.native.transforms.outline import outline_kernels
from anabranch.backends.native.transforms.ownership import share_slots, skip_copies_on_write
from anabranch.backends.native.transforms.parallelise import parallelise
from anabranch.backends.native.transforms.unroll_and_jam import unroll_and_jam
from anabranch.backends.native.transforms.vectorise import vectorise
from anabranch.backends.native.transforms.version_loops import version_loops
from anabranch.ir import DType

F32 = DType.float32
n, m, i, going = Var("n"), Var("m"), Var("i"), Var("going", DType.bool)
i0, i1, r0 = axis("i0"), axis("i1"), axis("r0")
x = Buffer("x", F32, owned=False)


def new(name, count=8):
    return Buffer(name, F32, size=4 * count)


def run(body, *passes, target=loops.Program().target):
    """The program whose function takes x, n and m, after some passes. It must be valid before and after each."""
    program = loops.Program(target)
    function = program.functions[loops.MAIN] = [Enter([Data(x), n, m], is_pinned=True), *body]
    verify(program)
    for each in passes:
        for part in program.procedures if each in (vectorise, unroll_and_jam) else [function]:
            each(part, program)
        verify(program)
    return program


def assert_function(program, expected):
    assert block_text(program.functions[loops.MAIN][1:]) == textwrap.dedent(expected).strip()


def assert_procedure(program, expected):
    (procedure,) = program.procedures
    assert procedure_text(procedure) == textwrap.dedent(expected).strip()


def counting(limit, *body, start=0, carried=(), following=()):
    last = Assign([(going, apply("lt", i.size + 1, limit)), (i, i.size + 1), *following], is_pinned=True)
    first = Assign([(going, apply("lt", start, limit)), (i, start)])
    return [first, While(going, [*body, last], carried, [Induction(i, start, 1, [limit])])]


def inside(place, length):
    return Check(apply("inside", place, length), routines.RAISE)


def fits(fn, a, b):
    return Check(Expr("fits", DType.bool, [from_size(a), from_size(b)], fn), routines.INT_OVERFLOW)


def mapping(to, source, fn="exp", count=8, **traits):
    return Kernel(((i0, count),), [Store(to, i0.size, apply(fn, load(source, i0.size)))], allocates=[to], **traits)


def giving(*buffers):
    return Return([word for buffer in buffers for word in (Take(buffer), Pointer(buffer))], is_pinned=True)


def test_only_the_checks_that_ranges_prove_are_dropped():
    checks = [inside(i.size, n.size), inside(i.size + 1, n.size), inside(i.size - 1, n.size), inside(i.size, m.size)]
    checks += [fits("add", i.size, 1), fits("add", i.size, 2), fits("mul", i.size, i.size)]
    assert_function(run(counting(n.size, *checks), eliminate_checks), """
        going, i = 0 < n, 0
        while going:  # i from 0 by 1, below n
            check inside(i + 1, n) else raise()
            check inside(i - 1, n) else raise()
            check inside(i, m) else raise()
            check fits(add, i, 2) else int_overflow()
            check fits(mul, i, i) else int_overflow()
            going, i = (i + 1) < n, i + 1
    """)  # fmt: skip


def test_an_assumption_holds_only_after_it_and_in_its_block():
    def proved():
        return inside(n.size, n.size + 1)

    body = [If(apply("lt", n, m), [proved(), loops.Assume(natural(n.size)), proved()]), proved()]
    assert_function(run(body, eliminate_checks), """
        if n < m:
            check inside(n, n + 1) else raise()
        check inside(n, n + 1) else raise()
    """)  # fmt: skip


def test_what_came_after_a_dropped_check_comes_after_the_checks_before_that():
    kept, dropped, reader = inside(n.size, m.size), inside(2, 5), Let(Var("y", F32), load(x, n.size))
    dropped.after, reader.after = frozenset([kept]), frozenset([dropped])
    run([kept, dropped, reader], eliminate_checks)
    assert reader.after == {kept}


def test_a_loop_gets_a_version_without_the_checks_that_its_ends_decide():
    place, found = Var("place"), Var("found")
    body = [Let(place, apply("wrap", i.size - m.size, 9)), inside(place.size, 9)]
    body += [Let(found, loops.expressions.cast(load(x, place.size), DType.int64)), inside(found.size, 9)]
    assert_function(run(counting(n.size, *body), version_loops), """
        going, i = 0 < n, 0
        if natural(- m) & natural(m + 9 - n):
            while going:  # i from 0 by 1, below n
                place: int64 = i - m
                found: int64 = int64(x[place])
                check inside(found, 9) else raise()
                going, i = (i + 1) < n, i + 1
        else:
            while going:  # i from 0 by 1, below n
                place: int64 = wrap(i - m, 9)
                check inside(place, 9) else raise()
                found: int64 = int64(x[place])
                check inside(found, 9) else raise()
                going, i = (i + 1) < n, i + 1
    """)  # fmt: skip


def test_a_check_behind_a_test_of_the_counter_makes_no_version():
    body = counting(n.size, If(apply("le", m, i), [inside(i.size - m.size, 9)]))
    before = block_text(body)
    assert_function(run(body, version_loops), before)


def recurrence(distance):
    first, table, changed = new("first"), Buffer("table", F32, length=8), Buffer("changed", F32)
    left, a, b, near, best = (Var(name, F32) for name in ("left", "a", "b", "near", "best"))
    body = [Let(left, load(table, i.size - distance)), Let(a, load(x, i.size)), Let(b, load(x, 0))]
    body += [Let(near, apply("minimum", left, a)), Let(best, apply("minimum", near, b))]
    body += [Assign([(Own(changed), Take(table)), (Data(changed), Pointer(table))]), Store(changed, i.size, best)]
    following = [(Own(table), Take(changed)), (Data(table), Pointer(changed))]
    start = Assign([(Own(table), Take(first)), (Data(table), Pointer(first))], allocates=[first])
    return [start, *counting(8, *body, start=2, carried=[table], following=following)]


def test_the_element_that_the_last_iteration_stored_passes_in_a_variable_and_is_compared_last():
    assert_function(run(recurrence(1), forward_stores), """
        new first: float32[] of 32 bytes
        own table, data table = take first, first
        going, i = 2 < 8, 2
        v0: float32 = 0.0
        if defined(table) & inside(i - 1, 8):
            v0 = table[i - 1]
        while going:  # i from 2 by 1, below 8
            left: float32 = v0
            a: float32 = x[i]
            b: float32 = x[0]
            near: float32 = minimum(left, a)
            best: float32 = minimum(a, b, left)
            own changed, data changed = take table, table
            changed[i] = best
            going, i, own table, data table, v0 = (i + 1) < 8, i + 1, take changed, changed, best
    """)  # fmt: skip


def test_an_older_element_is_still_loaded():
    assert_function(run(recurrence(2), forward_stores), block_text(recurrence(2)))


def test_kernels_fuse_past_what_neither_needs_and_leave_no_dead_buffer():
    a, b = new("a"), new("b")
    body = [mapping(a, x), Let(Var("y", F32), load(x, 0)), mapping(b, a, "neg"), giving(b)]
    assert_function(run(body, fuse, remove_dead_stores), """
        y: float32 = x[0]
        new b: float32[] of 32 bytes
        kernel i0 < 8:
            b[i0] = neg(exp(x[i0]))
        return take b, b
    """)  # fmt: skip


@pytest.mark.parametrize(("has_effect", "kernels"), [(False, 1), (True, 2)])
def test_kernels_fuse_past_a_branch_without_effects(has_effect, kernels):
    a, b = new("a"), new("b")
    branch = If(apply("lt", n.size, m.size), [Let(Var("y", F32), load(x, 0), has_effect=has_effect)])
    (function,) = run([mapping(a, x), branch, mapping(b, a, "neg"), giving(b)], fuse).functions.values()
    assert sum(isinstance(statement, Kernel) for statement in function) == kernels


def test_a_kernel_stays_after_its_check_and_after_the_elements_that_it_reads():
    a, b, c = new("a"), new("b"), new("c")
    check = Check(apply("lt", load(a, 0), 1), routines.RAISE)
    reversing = Kernel(((i0, 8),), [Store(c, i0.size, load(b, 7 - i0.size))], allocates=[c])
    body = [mapping(a, x), check, mapping(b, a, after=frozenset([check])), reversing, giving(c)]
    before = block_text(body)
    assert_function(run(body, fuse, remove_dead_stores), before)


def test_kernels_that_differ_in_buffers_and_numbers_are_one_procedure():
    a, b = new("a"), new("b")
    body = [
        Kernel(((i0, 8),), [Store(to, i0.size, apply("mul", load(source, i0.size + first), factor))], allocates=[to])
        for to, source, first, factor in [(a, x, n.size, 2.0), (b, a, 0, 3.0)]
    ]
    assert_function(run(body, outline_kernels), """
        new a: float32[] of 32 bytes
        kernel_0(&x[n], 2.0, a)
        new b: float32[] of 32 bytes
        kernel_0(a, 3.0, b)
    """)  # fmt: skip


def test_each_value_is_computed_in_the_outermost_loop_and_dense_axes_are_joined():
    a, i2 = new("a", 96), axis("i2")
    at = 32 * i0.size + 16 * i1.size + i2.size
    value = apply("add", apply("exp", load(x, i0.size)), load(x, at))
    kernel = Kernel(((i0, 3), (i1, 2), (i2, 16)), [Store(a, at, value)], allocates=[a])
    assert_procedure(run([kernel], outline_kernels), """
        procedure kernel_0(p0: float32[], p1: float32[]):
            for j0 in 0 .. 3:
                t0: float32 = p0[j0]
                t1: float32 = exp(t0)
                for j1 in 0 .. 32:
                    t2: float32 = p0[32 * j0 + j1]
                    t3: float32 = t1 + t2
                    p1[32 * j0 + j1] = t3
    """)  # fmt: skip


@pytest.mark.parametrize(("hand_off", "is_shared"), [(10_000, False), (1, True)])
def test_the_target_decides_whether_threads_share_a_kernel(hand_off, is_shared):
    program = run([mapping(new("a", 999), x, count=999)], outline_kernels, target=Target(thread_hand_off=hand_off))
    assert (program.procedures[0].split is not None) == is_shared


@pytest.mark.parametrize(("hints", "vectorised"), [((1000, 1), [True, False]), ((2, 1000), [False, True])])
def test_the_vector_axis_follows_the_hints_of_sizes(hints, vectorised):
    rows, columns, a = Var("rows", hint=hints[0]), Var("columns", hint=hints[1]), new("a")
    store = Store(a, i0.size * n.size + i1.size, apply("exp", apply("add", load(x, i0.size), load(x, i1.size))))
    kernel = Kernel(((i0, rows.size), (i1, columns.size)), [store], allocates=[a])
    (procedure,) = run([Let(rows, n), Let(columns, m), kernel], outline_kernels).procedures
    assert [each.plan.vectorise for each in loops.walk(procedure.body) if isinstance(each, loops.For)] == vectorised


def test_a_vector_loop_masks_its_last_lanes_and_then_folds_them():
    kernel = Kernel(((i0, 20),), [Fold(Var("total", F32), "max", apply("add", load(x, i0.size), load(x, 0)))])
    assert_procedure(run([kernel], outline_kernels, vectorise), """
        procedure kernel_0(p0: float32[]):
            t2: float32 = p0[0]
            reduce w0 by max:
                for j0 in 0 .. 21 - lanes by lanes:
                    w1: float32 vector = load_lanes(p0[j0], 1)
                    w2: float32 vector = w1 + splat(t2)
                    w0 max= w2
                if j0 < 20:
                    n3: int32 = int32(20 - j0)
                    w4: float32 vector = load_lanes(p0[j0], 1) in n3 lanes
                    w5: float32 vector = w4 + splat(t2) in n3 lanes
                    w6: float32 vector = where(first_lanes(n3), w5, splat(-inf))
                    w0 max= w6
            t0: float32 = across(max, w0)
            return t0
    """)  # fmt: skip


def test_reductions_in_lanes_run_side_by_side_and_share_what_they_can():
    a, product = new("a", 32), apply("mul", load(x, 32 * r0.size + i0.size), load(x, r0.size))
    total = Expr("reduce", F32, [product], ("sum", ((r0, n.size),)))
    kernel = Kernel(((i0, 32),), [Store(a, i0.size, total)], allocates=[a], is_short=True)
    assert_procedure(run([kernel], outline_kernels, vectorise, unroll_and_jam), """
        procedure kernel_0(p0: int64, p1: float32[], p2: float32[]):
            for j0 in 0 .. 32 - lanes by 2 * lanes:
                reduce w0_0 by sum, w0_1 by sum:
                    for j1 in 0 .. p0:
                        w1_0: float32 vector = load_lanes(p1[j0 + 32 * j1], 1)
                        w1_1: float32 vector = load_lanes(p1[lanes + j0 + 32 * j1], 1)
                        t2: float32 = p1[j1]
                        w2_0: float32 vector = w1_0 * splat(t2)
                        w2_1: float32 vector = w1_1 * splat(t2)
                        w0_0 sum= w2_0
                        w0_1 sum= w2_1
                p2[j0] by 1 = w0_0
                p2[lanes + j0] by 1 = w0_1
    """)  # fmt: skip


def test_a_short_search_in_lanes_is_speculative():
    found = Buffer("found", DType.int64, size=8 * 16)
    search = Expr("reduce", F32, [load(x, 16 * r0.size + i0.size)], ("max", ((r0, 9),)))
    kernel = Kernel(((i0, 16),), [Store(found, i0.size, position(search))], allocates=[found])
    assert_procedure(run([kernel], outline_kernels, vectorise), """
        procedure kernel_0(p0: float32[], p1: int64[]):
            for j0 in 0 .. 16 by lanes:
                reduce w0 by max at w1, speculatively:
                    for j1 in 0 .. 9:
                        w2: float32 vector = load_lanes(p0[j0 + 16 * j1], 1)
                        w0 max= w2, with w1 = j1
                w3: int64 vector = int64(w1)
                p1[j0] by 1 = w3
    """)  # fmt: skip


def test_a_buffer_is_released_after_its_last_reader_on_each_path():
    small, large, result = new("small"), new("large", 2000), new("result", 2000)
    body = [mapping(small, x), mapping(large, small)]
    body += [If(apply("lt", n, m), [mapping(result, large)], [mapping(result, x)]), giving(result)]
    assert_function(run(body, outline_kernels, place_on_stack, release_buffers), """
        stack small: float32[] of 32 bytes
        kernel_0(x, small)
        new large: float32[] of 8000 bytes
        kernel_0(small, large)
        if n < m:
            new result: float32[] of 8000 bytes
            kernel_0(large, result)
            release large
        else:
            release large
            new result: float32[] of 8000 bytes
            kernel_0(x, result)
        return move result, result
    """)  # fmt: skip


def updating(keeps_old):
    old, changed = new("old"), Buffer("changed", F32)
    claim = Call(routines.WRITABLE, [Own(changed, old), Pointer(old), 32], Data(changed))
    body = [loops.Alloc(allocates=[old]), claim, Store(changed, 0, const(1, F32)), giving(changed, *[old] * keeps_old)]
    return run(body, release_buffers, skip_copies_on_write, share_slots), old, changed


def test_the_only_owner_writes_in_place_and_keeps_its_slot():
    program, old, changed = updating(keeps_old=False)
    assert_function(program, """
        new old: float32[] of 32 bytes
        own changed, data changed = move old, old
        changed[0] = 1.0
        return move changed, changed
    """)  # fmt: skip
    assert changed.home is old.home is old


def test_a_buffer_that_is_needed_later_is_copied_on_write():
    program, old, changed = updating(keeps_old=True)
    assert_function(program, """
        new old: float32[] of 32 bytes
        data changed = writable(own changed from take old, old, 32)
        changed[0] = 1.0
        return move changed, changed, move old, old
    """)  # fmt: skip
    assert changed.home is old.home is None


def slow(to, source):
    return Call(routines.ARGSORT, [Pointer(source), Pointer(to)], allocates=[to], cost=1e6)


def test_slow_statements_overlap_only_if_they_are_independent():
    a, b, c = new("a"), new("b"), new("c")
    program = run([slow(a, x), slow(b, x), giving(a, b)], release_buffers, parallelise)
    assert_function(program, """
        parallel:
            task 0:
                new a: float32[] of 32 bytes
                argsort(x, a)
            task 1:
                new b: float32[] of 32 bytes
                argsort(x, b)
        return move a, a, move b, b
    """)  # fmt: skip
    assert [(task.inputs, task.outputs) for task in program.functions[loops.MAIN][1].tasks] == [([x], [a]), ([x], [b])]
    chain = [slow(a, x), slow(c, a), giving(c)]
    assert_function(run(chain, parallelise), block_text(chain))


def released_and_read():
    a = new("a")
    return [loops.Alloc(allocates=[a]), loops.Release(a), Let(Var("y", F32), load(a, 0))]


@pytest.mark.parametrize(("body", "complaint"), [
    ([Let(i, Var("unknown"))], "unknown is not defined"),
    ([If(apply("lt", n, m), [Let(i, n)]), Return([i])], "i is not defined"),
    (released_and_read(), "a is not defined, or has been released"),
    ([Let(i, load(x, 0))], "another type than its variable"),
    ([Store(x, 0, n)], "the buffer takes another type"),
    ([Let(going, loops.operation("lt", n, load(x, 0)))], "lt mixes types"),
    ([Check(n, routines.RAISE)], "not a bool"),
    ([Kernel(((i0, 4),), [Store(x, i0.size, load(x, i1.size))])], "an axis that it lacks"),
    ([Let(i, n, after=frozenset([inside(1, 2)]))], "a check that is not before it"),
])  # fmt: skip
def test_the_verifier_names_the_fault(body, complaint):
    with pytest.raises(InvalidLoopIR, match=complaint):
        run(body)
