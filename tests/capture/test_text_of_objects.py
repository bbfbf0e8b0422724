"""Printing and formatting objects from outside: the text is of this call's object, as it is at that point."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import json
import pathlib
import types

import numpy as np
import pytest
import torch
from torch import nn

import anabranch as ab


@dataclasses.dataclass
class Options:
    size: object


KINDS = {
    "dataclass": Options,
    "namespace": lambda n: types.SimpleNamespace(size=n),
    "argparse": lambda n: argparse.Namespace(size=n),
    "path": lambda n: pathlib.Path(str(n)),
    "duration": datetime.timedelta,
    "error": ValueError,
    "layer": lambda n: nn.Linear(n, 1),
    "wrapper": lambda n: collections.UserDict(size=n),
}
jit = functools.partial(ab.jit, backend="torch")


def show(value):
    print(value, [value])
    return f"got {value}", "3" in str(value)


@pytest.mark.parametrize("kind", KINDS)
def test_each_call_shows_its_own_object(kind, capsys):
    holder = types.SimpleNamespace()
    as_argument, from_outside = jit(show), jit(lambda: show(holder.value))
    for size in (1, 2, 3):
        holder.value = KINDS[kind](size)
        expected = show(holder.value), capsys.readouterr().out
        assert (as_argument(holder.value), capsys.readouterr().out) == expected
        assert (from_outside(), capsys.readouterr().out) == expected


def test_a_text_does_not_show_later_changes():
    def make():
        options, table = Options([torch.ones(1)]), collections.UserDict(count=0)
        model = nn.Sequential(nn.Dropout(0.5))
        optimiser = torch.optim.SGD([torch.ones(1)], 0.5)

        def f():
            text = f"{options} {table} {model} {optimiser}"
            options.size[0] += 1
            table["count"] += 1
            model[0].p /= 2
            optimiser.param_groups[0]["lr"] /= 2
            return text

        return f

    eager, compiled = make(), jit(make())
    assert [compiled() for _ in range(3)] == [eager() for _ in range(3)]


def test_a_branch_on_the_text_of_a_layer_follows_its_changes():
    model = nn.Sequential(nn.Dropout(0.5))
    compiled = jit(lambda: "0.5" in str(model))
    assert compiled()
    model[0].p = 0.1
    assert not compiled()


def test_equal_constants_keep_their_own_text():
    compiled = jit(lambda x: f"{[x.item(), 1]}" if x > 0 else f"{[x.item(), True]}")
    assert [compiled(torch.tensor(n)) for n in (1, 0)] == ["[1, 1]", "[0, True]"]


def test_keys_keep_their_class():
    point = collections.namedtuple("Point", "x y")(1, 2)
    found = jit(lambda: {point: 0, torch.Size([3]): 1})()
    assert list(map(type, found)) == [type(point), torch.Size]


def test_a_guard_does_not_fail_on_a_value_of_another_class():
    compiled = jit(lambda name: len(name))
    assert [compiled(name) for name in (type("Name", (str,), {})("a"), np.str_("ab"), b"abc")] == [1, 2, 3]


def test_empty_rows_do_not_pass_for_ints():
    compiled = jit(lambda count: torch.tensor([[1] * count for _ in range(count + 2)]))
    assert compiled(1).tolist() == [[1]] * 3
    with pytest.raises(ab.CaptureError, match="rows are empty"):
        compiled(0)


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_json_of_run_time_numbers(backend):
    def f(x):
        lines = []
        for step in range(len(x)):
            record = {"step": step, "loss": x[step].item(), "name": f"é{step}", "none": None}
            if x[step] > 1:
                record["large"] = True
            lines.append(json.dumps(record, sort_keys=True, indent=1) + "\n")
            record["step"] = -1
        return lines, json.dumps(x.tolist())

    compiled = ab.jit(f, backend=backend)
    for x in (torch.tensor([0.1, 2.0]), torch.tensor([float("nan"), 3.0, float("inf")])):
        assert compiled(x) == f(x)
    with pytest.raises(ab.CaptureError, match="JSON lacks"):
        ab.jit(lambda x: json.dumps({"loss": x}), backend=backend)(x)


def test_json_of_an_int_is_pinned_only_to_be_looked_into():
    logs, measures = jit(lambda step: json.dumps({"step": step})), jit(lambda step: len(json.dumps([step])))
    assert [(logs(step), measures(step)) for step in (1, 20)] == [('{"step": 1}', 3), ('{"step": 20}', 4)]
    assert logs.captures == 1


def test_an_item_shows_the_state_of_that_moment(capsys):
    class Track:
        count = 0

        def __init__(self):
            Track.count += 1
            self.number = Track.count

        def __repr__(self):
            return f"T({self.number}/{Track.count})"

    class Mode(enum.Enum):
        ON = 0

        def __str__(self):
            return f"on {Track.count}"

    ab.jit(lambda: print([Track(), (Track(),)], {"a": Options(Track())}, Mode.ON), backend="torch")()
    assert capsys.readouterr().out == "[T(1/3), (T(2/3),)] {'a': Options(size=T(3/3))} on 3\n"


@dataclasses.dataclass
class Hypothesis:
    length: int
    cache: int = dataclasses.field(default=0, repr=False)


class Token:
    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return f"<{self.number}>"


def test_a_loaded_program_prints_what_eager_prints(capsys, tmp_path):
    def show(n):
        print(Hypothesis(n), [Token(n)], collections.Counter(a=n), types.SimpleNamespace(a=n))
        return collections.Counter(a=n)

    ab.capture(show, 1).save(tmp_path / "show.abp")
    assert ab.load(tmp_path / "show.abp", backend="torch")(4)["absent"] == 0
    assert capsys.readouterr().out == "Hypothesis(length=4) [<4>] Counter({'a': 4}) namespace(a=4)\n"


def test_a_text_that_needs_its_class_is_not_saved(tmp_path):
    program = ab.capture(lambda n: print(collections.OrderedDict(a=Token(n))), 1)
    with pytest.raises(ab.ExportError, match=r"Token\.__repr__"):
        program.save(tmp_path / "show.abp")


def test_records_in_a_list_of_run_time_length_hide_their_fields(capsys):
    ab.jit(lambda x: print([Hypothesis(n) for n in x[x > 0].tolist()]), backend="torch")(torch.tensor([1, -2, 3]))
    assert capsys.readouterr().out == "[Hypothesis(length=1), Hypothesis(length=3)]\n"


def test_a_text_that_would_miss_a_change_is_refused():
    class Counted:
        count = 0

        def __repr__(self):
            return f"one of {self.count}"

    def show():
        Counted.count += 1
        print(collections.deque([Counted()]))

    with pytest.raises(ab.CaptureError, match="may read what the call changes"):
        ab.jit(show, backend="torch")()
