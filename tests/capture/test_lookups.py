"""Run-time positions and keys in long tables of constants, such as a vocabulary."""

import bisect
import collections
import itertools

import pytest
import torch
from support import agree

import anabranch as ab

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


def test_a_matrix_of_known_size_takes_run_time_positions():
    def pour(amount, depth):
        glasses = [[0] * 101 for _ in range(101)]
        glasses[0][0] = amount
        for row in range(depth):
            for place in range(row + 1):
                spilt = max(glasses[row][place] - 1, 0) / 2
                glasses[row + 1][place] += spilt
                glasses[row + 1][place + 1] += spilt
        return glasses[depth][:3]

    agree(pour, lambda: [(7, 2), (100, 30), (1, 101)])


def test_the_digits_of_a_number_that_may_be_a_float():
    def digit(n):
        return str(7 * 10 ** (n - 2))[0] if n < 9 else ""

    agree(digit, lambda: [(3,), (1,)], captures=None)


def test_nested_loops_of_known_length_are_not_all_computed_at_capture():
    def total():
        found = 0
        for i in range(1000):
            for j in range(1000):
                found += i * j % 7
        return found

    assert any(node.op.name == "loop" for node in ab.capture(total).module.walk())
    assert ab.jit(total, backend="native")() == total()
