"""An error of capture's own is reported, and passes neither for a refusal nor for an error of the program."""

import collections
import decimal
import math
import types

import pytest
import torch
from support import agree

import anabranch as ab
from anabranch.capture.builtins import registry
from anabranch.errors import InternalWarning


@pytest.fixture
def broken_model(monkeypatch):
    """Capture of `math.cbrt` on a run-time number fails with a KeyError."""
    monkeypatch.setitem(registry.BUILTINS, id(math.cbrt), lambda m, x: {}["planted"])


def test_the_program_cannot_catch_it(broken_model, reported_faults):
    def root(x):
        try:
            return math.cbrt(x.item())
        except KeyError:
            return 0.0

    with pytest.warns(InternalWarning), pytest.raises(ab.CaptureError, match="capture failed here with KeyError"):
        ab.jit(root, backend="torch")(torch.tensor(8.0))
    assert [type(error) for error in reported_faults.values()] == [KeyError]
    reported_faults.clear()


def test_an_earlier_refusal_does_not_hide_it(broken_model, reported_faults):
    def root(x, sizes):
        x = x.view(*[size + 0 for size in sizes])  # Refused until the list has a known length.
        return math.cbrt(x.sum().item())

    with pytest.warns(InternalWarning), pytest.raises(ab.CaptureError, match="capture failed here with KeyError"):
        ab.jit(root, backend="torch")(torch.ones(6), [2, 3])
    reported_faults.clear()


def test_it_is_reported_when_capture_gets_round_it(broken_model, reported_faults):
    def root(x):
        return (lambda: math.cbrt(x))() if x > 0 else 0.0

    with pytest.warns(InternalWarning):
        assert ab.jit(root, backend="torch")(8.0) == 2.0
    reported_faults.clear()


def test_arguments_that_a_model_lacks_are_no_type_error():
    agree(lambda base: int("11", base=base), lambda: [(2,)])


def test_a_tuple_of_run_time_length_is_a_tuple():
    def facts(items):
        row = tuple(items)
        return row == items, row == (1, 2), hasattr(row, "append"), type(row * 2) is tuple, len(row + row), row < (2,)

    agree(facts, lambda: [([1, 2],), ([3],)])
    agree(lambda items: {tuple(items): 1}[1, 2], lambda: [([1, 2],)])


def test_a_class_of_the_program_is_not_given_to_a_real_function():
    def descending():
        class Key:
            def __init__(self, value):
                self.value = value

            def __lt__(self, other):
                return self.value > other.value

        return sorted([1, 2, 3], key=Key)

    agree(descending, lambda: [()])


def test_a_run_time_number_meets_other_kinds_of_number():
    agree(lambda n: (1j * n, 3 + 0j == n, decimal.Decimal(1) + n, b"a" * n), lambda: [(3,)])


def test_items_are_removed_in_a_loop():
    def prune(values, limit):
        for value in values:
            if value > limit:
                values.remove(value)
        return values

    agree(prune, lambda: [([1, 5, 6, 2], 3), ([7, 7, 7], 0)])


def test_a_namespace_is_made_and_returned():
    def count(n):
        space = types.SimpleNamespace(total=0)
        for i in range(n):
            space.total += i
        return space

    assert ab.jit(count, backend="torch")(4) == types.SimpleNamespace(total=6)


def test_a_model_that_declines_on_some_paths():
    def has_one(n):
        members = {0, 2}
        members.add(n)
        return 1 in members

    agree(has_one, lambda: [(3,), (1,), (2,)])


def test_a_pattern_that_fails_binds_nothing():
    def last(n, d):
        i = 0
        match n, d:
            case [*_, i, 2] | [i, 3]:
                pass
        return i

    agree(last, lambda: [(5, 1), (5, 2), (5, 3)])


def test_nested_generators_over_ranges():
    agree(lambda x: all(any(x[0] > i for i in range(len(x) - 1)) for _ in range(3)))


def test_a_view_of_one_of_two_dicts():
    def reorder(x):
        table = {"one": 1, "two": len(x)}
        for name, _ in list(table.items()):
            table[name] = 1
            if x.sum() > 0:
                ordered = collections.OrderedDict(table)
                ordered.move_to_end("two")
                table = dict(ordered)
        return table

    agree(reorder)
