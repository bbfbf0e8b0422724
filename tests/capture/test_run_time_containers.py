"""Dicts, sets and lists whose keys or lengths come from the data."""

import collections
import copy
import dataclasses
import itertools
import math

import pytest
import torch
from support import agree

import anabranch as ab


def counts_pairs(x):
    seen = {}
    for i in range(len(x) - 1):
        pair = x[i].item(), x[i + 1].item()
        seen[pair] = seen.get(pair, 0) + 1
    return seen


def groups(x):
    found = collections.defaultdict(list)
    for place, value in enumerate(x.tolist()):
        found[value].append(place)
    return found, found.default_factory


def toggles(x):
    table = {}
    for value in x.tolist():
        if table.pop(value, None) is None:
            table[value] = len(table)
    return table, list(table), set(x.tolist())


def transposes(x):
    values, places = zip(*[(value, place) for place, value in enumerate(x.tolist())], strict=True)
    return list(values), list(places)


def steps(x):
    items = x.tolist()
    items[::2] = [0] * len(items[::2])
    del items[1::3]
    recent = collections.deque(items, len(x) // 2)
    return items, recent, str(recent), items[-len(x) // 2 :], [{item} for item in items]


def selects(x):
    return list(itertools.permutations(x.tolist()[:3], 2)), list(itertools.combinations(x.tolist(), 2))


def tokens():
    return [(torch.tensor(row),) for row in ([1], [2, -7, 2, -7, 2], [i * i % 11 for i in range(30)])]


@pytest.mark.parametrize("program", [counts_pairs, groups, toggles, transposes, steps, selects])
def test_as_in_eager(program):
    agree(program, tokens)


def test_a_table_in_native_code():
    agree(counts_pairs, tokens, "native")


def writes_to_items(x):
    items = [v * 2 for v in x]
    for item in items:
        item += 1
    items[:][0].zero_()
    return items


def appends_one_accumulator(x):
    total, seen = 0, []
    for v in x:
        total += v
        seen.append(total)
    return torch.stack(seen), seen


def writes_to_fields(x):
    records = [{"score": v + 1} for v in x]
    for record in records:
        record["score"] *= 2
    return [record["score"] for record in records]


def writes_to_an_argument(items):
    for item in items:
        item += 1
    return sum(items)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("function", [writes_to_items, appends_one_accumulator, writes_to_fields])
def test_tensors_without_axes_are_written_in_lists(function, backend):
    agree(function, backend=backend)


def test_tensors_without_axes_are_written_in_a_list_that_is_an_argument():
    agree(writes_to_an_argument, lambda: [([torch.tensor(float(i)) for i in range(count)],) for count in (3, 1, 5)])


def test_a_dict_of_counters():
    def count(edges):
        found = collections.defaultdict(collections.Counter)
        for a, b in edges:
            found[a][b] += 1
        return len(found), found[0][1], found[0][2], found[1][2], len(found[0])

    agree(count, lambda: [([(0, 1), (1, 2), (0, 2), (0, 1)],), ([(3, 3)],)])


def test_tensors_are_summed_under_a_few_known_keys():
    def by_parity(x):
        sums = collections.defaultdict(int)
        for i in range(len(x)):
            sums[i % 2] += x * i
        return sums[0]

    agree(by_parity)


def test_columns_of_unlike_types():
    def batched(x):
        kept, at = [], 0
        while at < len(x) and x[at, 0] < 5:
            kept.append((x[at], at, x[at].sum()))
            at += 1
        rows, places, sums = zip(*kept, strict=True)
        return torch.stack(rows), torch.tensor(places), torch.tensor(sums)

    compiled = ab.jit(batched)
    for start in (0.0, 3.0):
        x = torch.arange(8.0).view(4, 2) + start
        torch.testing.assert_close(compiled(x), batched(x))


def test_the_best_checkpoint_is_loaded_after_a_loop():
    def fitted(layer, x):
        best, kept = math.inf, None
        for _ in range(3):
            layer.bias.data -= 1
            if (loss := layer(x).abs().sum().item()) < best:
                best, kept = loss, copy.deepcopy(layer.state_dict())
        layer.load_state_dict(kept)
        return best

    ours, x = torch.nn.Linear(2, 2), torch.randn(3, 2)
    theirs = copy.deepcopy(ours)
    assert ab.jit(fitted)(ours, x) == pytest.approx(fitted(theirs, x), rel=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@dataclasses.dataclass
class Beam:
    score: float
    tokens: list


def best_path(x):
    state, best = {"path": [], "counts": [[0, 0], [0, 0]]}, None
    for place, value in enumerate(x.tolist()):
        state["path"].append(place)
        state["counts"][place % 2][value > 0] += 1
        if value > 0:
            best = copy.deepcopy(state)
    return best


@pytest.mark.parametrize(
    "program",
    [
        best_path,
        lambda x: copy.deepcopy({"a": x.tolist()}),
        lambda x: dataclasses.asdict(max([Beam(v, x.tolist()) for v in x.tolist()], key=lambda beam: beam.score)),
    ],
)
def test_a_deep_copy_follows_lists_of_run_time_length(program):
    agree(program)


def test_a_replay_buffer_is_unzipped():
    class Memory:
        def __init__(self):
            self.steps = collections.deque(maxlen=3)

        def __call__(self, x):
            self.steps.append((x.sum(), len(x)))
            sums, lengths = zip(*self.steps)
            return torch.stack(sums), torch.tensor(lengths)

    agree(Memory())


SETTINGS = {"sizes": [1]}


def evolves(x):
    count = len(x)
    grid = [[int(x[i] > x[j]) for j in range(count)] for i in range(count)]
    for _ in range(count):
        new = copy.deepcopy(grid)
        for i in range(count):
            for j in range(count):
                new[i][j] = (grid[i - 1][j] + grid[i][j - 1]) % 3
        grid = new
    return grid


def shares_settings(x):
    records = [{"value": value, "settings": SETTINGS} for value in x.tolist()]
    copies = copy.deepcopy(records)
    copies[0]["settings"]["sizes"].append(2)
    return copies[-1]["settings"], SETTINGS


def repeats_a_row(x):
    rows = []
    for value in x.tolist():
        rows += [[value]] * 2
    copies = copy.deepcopy(rows)
    copies[0][0] = 7.0
    return copies[1][0], rows[1][0]


@pytest.mark.parametrize("program", [evolves, shares_settings])
def test_a_deep_copy_of_rows_keeps_what_they_share(program):
    agree(program, captures=None)


def best_of_all(x):
    beams = [Beam(value, None) for value in x.tolist()]
    everyone, best = copy.deepcopy((beams, max(beams, key=lambda beam: beam.score)))
    best.score += 100
    return [beam.score for beam in everyone]


def one_tensor_twice(x):
    rows = [x * value for value in x.tolist()]
    copies = copy.deepcopy([rows[place // 2] for place in range(len(rows))])
    copies[0].zero_()
    return copies[1]


def with_a_memo(x):
    rows, memo = [[value] for value in x.tolist()], {}
    copies, first = copy.deepcopy(rows, memo), copy.deepcopy(rows[0], memo)
    first[0] += 10
    return copies[0][0]


def test_a_deep_copy_keeps_two_names_of_an_item():
    agree(best_of_all)


@pytest.mark.parametrize("program", [one_tensor_twice, with_a_memo, repeats_a_row])
def test_a_deep_copy_that_would_part_two_names_is_refused(program):
    with pytest.raises(ab.CaptureError):
        ab.jit(program, backend="torch")(torch.tensor([1.0, 3.0, 2.0]))
