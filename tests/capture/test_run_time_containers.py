"""Dicts, sets and lists whose keys or lengths come from the data."""

import collections
import itertools

import pytest
import torch
from support import agree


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
