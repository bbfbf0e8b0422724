"""Objects that change, or are linked, where the graph could otherwise hold only copies of them."""

import collections
import dataclasses
import heapq
import types

import pytest
import torch
from support import agree

import anabranch as ab


@dataclasses.dataclass
class Tally:
    key: int
    count: int = 0


class Node:
    def __init__(self, value, parent=None):
        self.value, self.parent = value, parent


class Element:
    def __init__(self):
        self.parent, self.size = self, 1


class Branch:
    def __init__(self, parent=None):
        self.children = []
        if parent is not None:
            parent.children.append(self)


@dataclasses.dataclass
class Beam:
    score: torch.Tensor
    tokens: list


def numbers():
    return [([3, 1, 3, 2, 1, 3],), ([4],), ([2, 0, 2, 5],)]


def tallies(values):
    found = []
    for value in values:
        for tally in found:
            if tally.key == value:
                tally.count += 1
                break
        else:
            found.append(Tally(value))
    return found


def dicts_in_two_lists(values):
    records = [{"value": value, "seen": False} for value in values]
    odd = [record for record in records if record["value"] % 2]
    for record in odd:
        record["seen"] = True
    odd.sort(key=lambda record: record["value"])
    return records, odd


def gains_an_attribute(values):
    tallies = [types.SimpleNamespace(key=value) for value in values]
    tallies[-1].note = "last"
    return [getattr(tally, "note", None) for tally in tallies]


def follows_parents(values):
    node = None
    for value in values:
        node = Node(value, node)
    path = []
    while node is not None:
        path.append(node.value)
        node = node.parent
    return path


def union_find(values):
    elements = [Element() for _ in range(len(values) + 5)]

    def find(element):
        while element.parent is not element:
            element = element.parent
        return element

    for place, value in enumerate(values):
        first, second = find(elements[place]), find(elements[value])
        if first is not second:
            first.parent, second.size = second, first.size + second.size
    return [find(element).size for element in elements]


def gives_itself_away(values):
    branches = [Branch()]
    for value in values:
        branches.append(Branch(branches[value % len(branches)]))
    return [len(branch.children) for branch in branches]


def beams_grow(values):
    beams = [Beam(torch.zeros(()), [])]
    for value in values:
        beams.append(Beam(beams[0].score - value, list(beams[0].tokens)))
        for beam in beams:
            beam.tokens.append(value)
            beam.score = beam.score + len(beam.tokens)
        beams = beams[-values[0] :]
    return beams


def objects_are_keys(values):
    nodes = [Node(value) for value in values]
    visits = {}
    for value in values:
        node = nodes[value % len(nodes)]
        visits[node] = visits.get(node, 0) + 1
    return [visits.get(node) for node in nodes]


def inner_list_in_a_tuple(values):
    rows = [[value] for value in values]
    pairs = [(0, rows[0]) for _ in values]
    rows[0].append(9)
    return pairs


def inner_list_outlives_its_place(values):
    rows = [[value] for value in values]
    first = rows[0]
    rows.reverse()
    first.append(9)
    return rows


def recursion_fills_a_new_list(values):
    def fill(found, depth):
        if depth > 0:
            inner = []
            fill(inner, depth - 1)
            found.append(len(inner) + depth)

    found = []
    fill(found, values[0])
    return found


def recursion_changes_what_it_passed_on(values):
    def deepest(depth, outer):
        if depth <= 0:
            return outer
        own = Tally(depth)
        found = deepest(depth - 1, own)
        own.count += 10
        return found

    return deepest(values[0], Tally(0))


def recursion_changes_what_its_caller_holds(values):
    stack = [Tally(0)]

    def descend(depth):
        stack[-1].count += 1
        if depth <= 0:
            return 0
        own = Tally(depth)
        stack.append(own)
        return descend(depth - 1) + own.count

    return descend(values[0])


def popped_from_a_copy(values):
    tallies = [Tally(value) for value in values]
    others = tallies[:]
    tallies.pop().count = 100
    return others[-1].count


def popped_inside_a_tuple(values):
    pairs = [(value, [value]) for value in values]
    others = list(pairs)
    pairs.pop()[1].append(5)
    return others


def changes_while_iterated(values):
    queues = [collections.deque([value]) for value in values]
    for item in queues[0]:
        queues[-1].append(item)
    return [len(queue) for queue in queues]


def heap_entries_are_cancelled(values):
    heap, entries = [], []
    for value in values:
        entries.append([value, True])
        heapq.heappush(heap, entries[-1])
    entries[0][1] = False
    return heap


PROGRAMS = [
    *(tallies, dicts_in_two_lists, gains_an_attribute, follows_parents, union_find, gives_itself_away, beams_grow),
    *(objects_are_keys, inner_list_in_a_tuple, inner_list_outlives_its_place, recursion_fills_a_new_list),
    *(popped_from_a_copy, popped_inside_a_tuple, changes_while_iterated, heap_entries_are_cancelled),
    *(recursion_changes_what_it_passed_on, recursion_changes_what_its_caller_holds),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_agrees_with_python(program):
    agree(program, numbers)


def test_in_native_code():
    agree(beams_grow, numbers, "native")


def test_a_saved_program_gives_one_object_for_each(tmp_path):
    ab.capture(dicts_in_two_lists, [1, 2]).save(tmp_path / "records.abp")
    records, odd = ab.load(tmp_path / "records.abp", backend="torch")([3, 2, 1])
    assert (records, odd) == dicts_in_two_lists([3, 2, 1]) and odd[0] is records[2]


def test_state_has_the_changes_before_an_exception():
    holder = types.SimpleNamespace()

    def count(values):
        holder.found = found = [Tally(value) for value in values]
        for tally in found:
            tally.count = 6 // tally.key

    with pytest.raises(ZeroDivisionError):
        ab.jit(count, backend="torch")([2, 0])
    assert holder.found == [Tally(2, 3), Tally(0)]


def test_gradients_flow_through_fields():
    def total(x):
        beams = [Beam(row, []) for row in x]
        for beam in beams:
            beam.score = beam.score * beams[0].score
        return torch.stack([beam.score for beam in beams]).sum()

    x = torch.tensor([2.0, 3.0], requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in (ab.jit(total, backend="torch"), total)))


def test_a_generator_that_calls_itself_is_refused():
    def count_down(number):
        if number > 0:
            yield number
            yield from count_down(number - 1)

    with pytest.raises(ab.CaptureError, match="a generator calls itself"):
        ab.jit(lambda x: list(count_down(int(x))), backend="torch")(torch.tensor(3))


def test_returning_a_chain_is_refused():
    def chain(count):
        node = None
        for value in range(count):
            node = Node(value, node)
        return node

    with pytest.raises(ab.CaptureError, match="linked to any number"):
        ab.jit(chain, backend="torch")(3)
