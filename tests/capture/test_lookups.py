"""Run-time positions and keys in long tables of constants, such as a vocabulary."""

import bisect
import collections
import itertools

import pytest
import torch
from support import agree

WORDS = [f"wörd{number}" * (number % 3) for number in range(1000)]
BY_NUMBER = dict(enumerate(WORDS))
SPARSE = {number * number: number / 2 for number in range(-5, 100)}
LETTERS = {number: chr(33 + number) for number in range(65)}
SQUARES = [number * number for number in range(100_000)]


def until_a_word(ids):
    kept = []
    for number in ids.tolist():
        if (word := WORDS[number]) == "wörd7":
            break
        kept.append(word)
    return kept


def bumped(ids):
    counts = list(range(5000))
    for number in ids.tolist():
        counts[number] += 1
    return counts[:10], sum(counts)


PROGRAMS = {
    "list": lambda ids: " ".join([WORDS[number] for number in ids.tolist()]),
    "dict": lambda ids: [BY_NUMBER[number] for number in ids.tolist()],
    "few letters": lambda ids: "".join([LETTERS.get(number, "?") for number in ids.tolist()]),
    "sparse keys": lambda ids: [(number in SPARSE, SPARSE.get(number, -1.0)) for number in ids.tolist()],
    "label": lambda ids: print(WORDS[ids.max()]),
    "numbers": lambda ids: sum(SQUARES[number] for number in ids.tolist()),
    "range": lambda ids: [range(3, 3000, 3)[number] for number in ids.tolist()],
    "huge range": lambda ids: bisect.bisect_left(range(10**9), int(ids.max()), key=lambda n: n * n),
    "runs": lambda ids: "".join("_abc"[key] for key, _ in itertools.groupby((ids % 4).tolist()) if key),
    "compared": until_a_word,
    "changed": bumped,
}


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_lookup_gives_pythons_answer(name, backend):
    rows = [[1, 2, 7, 64, 65], [999, 0, 9, 9801 % 1000], [-1, -1000], [1000], [4, 10**6]]
    agree(PROGRAMS[name], lambda: [(torch.tensor(row),) for row in rows], backend)


def test_lists_of_neighbours_need_no_capture_for_each_graph():
    def neighbours(edges):
        found = collections.defaultdict(list)
        for a, b in edges:
            found[a].append(b)
            found[b].append(a)
        return found[0], found[2]

    agree(neighbours, lambda: [([[0, 1], [0, 2], [2, 3]],), ([[2, 2], [5, 0], [0, 2]],)])


def test_a_string_that_doubles_in_a_loop():
    def pairings(count):
        names = [str(number) for number in range(count)]
        while count > 1:
            for place in range(count // 2):
                names[place] = f"({names[place]},{names[count - place - 1]})"
            count //= 2
        return names[0]

    agree(pairings, lambda: [(4,), (16,)])
