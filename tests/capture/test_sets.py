"""Sets of run-time values, and the order of the members of any set."""

import dataclasses
import marshal
import random

import pytest
from support import agree

import anabranch as ab


def changes(steps):
    members, seen = set(), []
    for kind, value in steps:
        if kind < 6:
            members.add(value)
        elif kind < 9:
            members.discard(value)
        elif members:
            seen.append(members.pop())
    return seen, list(members)


def combines(steps):
    first, second = {value for kind, value in steps if kind % 3}, {value for kind, value in steps if kind > 6}
    return list(first - second), first > second


def hashes(steps):
    return [hash((kind - 5, value / 8, (value * 2**50,))) for kind, value in steps], hash(-1), hash(steps[0][1] * 1e300)


@dataclasses.dataclass(frozen=True)
class Cell:
    row: int
    column: int


def has_objects(steps):
    return [cell.row for cell in {Cell(kind, value % 2) for kind, value in steps}]


def random_steps():
    pick = random.Random(0).randrange
    sizes = [(count, span) for count in (1, 6, 40, 300) for span in (5, 60, 1000)]
    return [([(pick(10), pick(-span, span)) for _ in range(count)],) for count, span in sizes]


@pytest.mark.parametrize("program", [changes, combines, hashes, has_objects])
def test_has_pythons_order(program):
    agree(program, random_steps)


def test_in_native_code():
    agree(changes, random_steps, "native")


def test_known_members_keep_their_order_and_stay_known():
    def known(x):
        members = set(range(40))
        members -= set(range(30))
        names = {"a": 1, "b": 2, "c": 3}.keys() & {"c", "a"}
        axes = tuple(set(range(x.dim())) - {1})
        return list(members), members.pop(), list(names), list({40, 8, 16, 24, 1}), x[None].sum(axes)

    agree(known)


def test_the_order_of_run_time_strings_is_refused():
    compiled = ab.jit(lambda count: list({str(number) for number in range(count)}), backend="torch")
    assert compiled(1) == ["0"]
    with pytest.raises(ab.CaptureError, match="order of this set"):
        compiled(2)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_display_of_constants_has_the_order_of_the_loaded_code(is_cached, tmp_path):
    path = tmp_path / "displays.py"
    path.write_text("def orders(x):\n    return list({40, 8, 16, 24, 1}), [n for n in {48, 16, 32}], list({8, 0})\n")
    code, scope = compile(path.read_text(), str(path), "exec"), {}
    exec(marshal.loads(marshal.dumps(code)) if is_cached else code, scope)
    agree(scope["orders"])
