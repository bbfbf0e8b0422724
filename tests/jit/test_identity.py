"""What is one object in eager is one object in compiled code, and what is two is two."""

import types

import pytest
import torch
from torch import nn

import anabranch as ab

A, B = torch.ones(2), torch.ones(2)


def jit(function):
    return ab.jit(function, backend="torch")


def test_weights_are_tied_and_untied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def penalty(x):
        return x * sum(p.square().sum() for p in model.parameters())

    compiled = jit(penalty)
    for weight in (model[1].weight, model[0].weight, nn.Parameter(torch.ones(2, 2))):
        model[1].weight = weight
        torch.testing.assert_close(compiled(A), penalty(A))
    assert compiled.captures == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: id(a) == id(b),
        lambda a, b: len({a, b}),
        lambda a, b: len({id(a), id(b)}),
        lambda a, b: {a: 1, b: 2}[a],
        lambda a, b: {(id(a), 0): 1}.get((id(b), 0)),
        lambda a, b: b in {a},
        lambda a, b: (a if a.sum() > 0 else a + 1) is (b if a.sum() > -5 else b + 1) if a is not b else None,
    ],
)
def test_one_tensor_is_passed_twice(function):
    compiled = jit(function)
    for pair in [(A, B), (A, A), (B, A), (B, B), (A.clone(), B.clone())]:
        assert compiled(*pair) == function(*pair)
    assert compiled.captures == 2


def test_a_program_checks_the_identities_that_it_depends_on(tmp_path):
    for example, other in [((A, A), (A, B)), ((A, B), (A, A))]:
        program = saved(lambda a, b: a * (len({a, b}) + (a is b)), tmp_path, *example)
        assert all(program(*example).tolist() == [2, 2] for _ in range(2))
        with pytest.raises(ab.InputError, match="as at capture"):
            program(*other)


def test_tensors_in_a_list_argument():
    compiled = jit(lambda x, items: (x is items[0], items[0] is items[1]))
    assert [compiled(A, items) for items in ([B, A], [A, A], [B, B])] == [(False, False), (True, True), (False, True)]
    assert jit(lambda x, y: x in [y])(A, A)


def test_the_number_that_id_gives():
    known = {id(A)}
    for function in (id, lambda x: id(x) in known, lambda x: id(x) == min(known), lambda x: {id(x): 1}):
        compiled = jit(function)
        assert [compiled(x) for x in (B, A)] == [function(x) for x in (B, A)]
    with pytest.raises(ab.CaptureError, match="`id` of a tensor"):
        jit(lambda x: id(x + 1))(A)


def test_an_outside_dict_has_tensors_for_keys():
    steps = {A: 1, B: 5}

    def step(x):
        steps[x] += 1
        return sum(key.sum() * count for key, count in steps.items())

    compiled = jit(step)
    assert [compiled(x) for x in (A, B, A)] == [14, 16, 18] and list(steps.values()) == [3, 6]


def test_keys_that_only_a_run_can_tell_apart_are_refused():
    with pytest.raises(ab.CaptureError, match="one object"):
        jit(lambda x: (x if x.sum() > 0 else -x) in {x})(A)


def twice(x, n):
    steps, first, second = list(range(n)), {"x": x + 1}, {"x": x + 2}
    return steps, steps, first, [second], first if x.sum() > 0 else second


def saved(function, tmp_path, *example):
    ab.capture(function, *example).save(tmp_path / "program.abp")
    return ab.load(tmp_path / "program.abp", backend="torch")


@pytest.mark.parametrize("portable", [False, True])
def test_an_object_is_returned_twice(portable, tmp_path):
    compiled = saved(twice, tmp_path, A, 2) if portable else jit(twice)
    for x in (A, -A):
        steps, again, first, (second,), picked = compiled(x, 3)
        assert steps is again and steps == [0, 1, 2] and picked is (first if x is A else second)


@pytest.mark.parametrize("portable", [False, True])
def test_an_object_is_returned_and_kept_in_an_argument(portable, tmp_path):
    def function(x, table, sizes):
        table["last"] = table["inner"]["last"] = made = [x + 1]
        return made, table, sizes

    compiled = saved(function, tmp_path, A, {"inner": {}}, [1]) if portable else jit(function)
    inner, sizes = {}, [1, 2]
    table = {"inner": inner}
    made, same_table, same_sizes = compiled(A, table, sizes)
    assert made is table["last"] is inner["last"] and table["inner"] is inner
    assert same_table is table and same_sizes is sizes


def test_an_object_is_returned_and_kept_in_several_places():
    holder, log = types.SimpleNamespace(), []

    def report(x):
        holder.first = holder.second = made = {"loss": x.sum()}
        log.append(made)
        made["size"] = len(x)
        return made

    compiled = jit(report)
    for _ in range(3):
        made = compiled(A)
        assert made is holder.first is holder.second is log[-1] and made == {"loss": 2, "size": 2}
    assert compiled.captures == 1


def test_state_that_an_earlier_call_made_is_returned_as_itself():
    holder = types.SimpleNamespace(first=None, second=None)

    def record(x):
        if holder.first is None:
            holder.first = holder.second = []
        holder.first.append(len(x))
        return holder.first, len(holder.second)

    compiled = jit(record)
    for count in (1, 2, 3):
        items, length = compiled(A)
        assert items is holder.first is holder.second and length == len(items) == count


def test_an_argument_is_kept_as_itself():
    holder = types.SimpleNamespace(last=None)

    def keep(x, options):
        holder.last = options
        return x

    compiled = jit(keep)
    for options in ({"a": 1}, {"a": 1}, {"a": 2}):
        compiled(A, options)
        assert holder.last is options
    assert compiled.captures == 1


def test_a_list_in_the_state_is_replaced_by_an_equal_one():
    holder = types.SimpleNamespace(items=[])

    def function(x):
        if x.sum() > 0:
            holder.items.append(1)
        else:
            holder.items = None

    compiled = jit(function)
    compiled(A)
    holder.items = [1]
    compiled(A)
    assert holder.items == [1, 1]


def test_a_program_sees_a_tensor_that_it_never_uses():
    tables = [torch.ones(2), torch.zeros(2)]
    program = ab.capture(lambda x: x - list(tables)[0], A)
    assert "zeros" not in str(program) and program(A * 5).tolist() == [4, 4]


def test_a_list_that_an_earlier_call_made_is_filled_and_handed_over():
    holder = types.SimpleNamespace(state=None)

    def function(x):
        if holder.state is None:
            holder.state = {"batch": []}
        batch = holder.state["batch"]
        batch.append(x)
        if len(batch) == 3:
            holder.state = None
        return batch

    compiled = jit(function)
    results = [compiled(A) for _ in range(7)]
    assert [len(batch) for batch in results] == [3] * 6 + [1] and len(set(map(id, results))) == 3


def test_a_program_that_fails_keeps_its_changes_to_arguments(tmp_path):
    def function(x, options, sizes):
        options["steps"] = 1
        del options["old"]
        sizes.append(len(x))
        if x.sum() > 0:
            raise ValueError
        options["steps"] = 5

    program = saved(function, tmp_path, A, {"steps": 2, "old": 0}, [1])
    options, sizes = {"steps": 2, "old": 0}, [7]
    with pytest.raises(ValueError):
        program(A, options, sizes)
    assert options == {"steps": 1} and sizes == [7, 2]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_what_is_kept_before_an_error_is_the_same_tensor(backend):
    kept = types.SimpleNamespace(given=A, first=A, second=B)

    def keep(x, fails):
        if fails > 0:
            kept.given = x
            kept.first = kept.second = x * 2
            raise ValueError

    with pytest.raises(ValueError):
        ab.jit(keep, backend=backend)(x := torch.ones(2), 1)
    assert kept.given is x and kept.first is kept.second and kept.first.tolist() == [2, 2]


def kept_or_replaced(x):
    y = x if x.sum() > 0 else x * 2
    z = y
    while z.abs().sum() > 4:
        z = z / 2 if z[0] > 0 else x / 4
    a, b = x, x + 1
    for _ in range(int(x[1].abs())):
        a, b = b, a
    return y is x, z is x, z is not y, a is x, x is b


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_whether_a_branch_or_a_loop_kept_a_tensor(backend):
    compiled = ab.jit(kept_or_replaced, backend=backend)
    for pair in [(1.0, 0.0), (1.0, 1.0), (-1.0, 0.0), (9.0, 2.0), (-9.0, 3.0)]:
        assert compiled(torch.tensor(pair)) == kept_or_replaced(torch.tensor(pair))
    assert compiled.captures == 1


def test_truncated_normal_draws():
    def noise(x):
        return torch.nn.init.trunc_normal_(torch.empty_like(x), a=-0.6, b=0.8)

    torch.testing.assert_close(*(torch.manual_seed(0) and run(torch.ones(5, 7)) for run in (ab.jit(noise), noise)))
