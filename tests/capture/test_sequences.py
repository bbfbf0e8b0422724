"""Tuples that grow, rows of nested lists, and queues, as decoders and meters use them."""

import collections
import itertools

import numpy as np
import pytest
import torch
from support import agree

import anabranch as ab


def matrices():
    torch.manual_seed(0)
    return [(torch.randn(rows, 3),) for rows in (4, 2, 6)] + [(-torch.ones(2, 3),)]


def counts_prefixes(x):
    prefix, seen = (), {}
    for token in x.argmax(1).tolist():
        prefix += (token,)
        seen[prefix[-2:]] = seen.get(prefix[-2:], 0) + 1
    return prefix, sorted(seen.values())


def keeps_the_best_tuples(x):
    beams = [((), 0.0)]
    for row in x:
        longer = [(tokens + (at,), score + row[at].item()) for tokens, score in beams for at in range(len(row))]
        beams = sorted(longer, key=lambda beam: -beam[1])[:2]
    return beams


def merges_prefixes(x):
    beams = [((), 1.0)]
    for row in x.softmax(1).tolist():
        merged = collections.defaultdict(float)
        for token, chance in enumerate(row):
            for prefix, score in beams:
                merged[prefix + (token,) if token else prefix] += score * chance
        beams = sorted(merged.items(), key=lambda beam: -beam[1])[:2]
    return beams[0]


def picks_a_row_or_none(x):
    scores = [row[0].item() for row in x if row[0] > 0]
    try:
        return x.tolist()[scores.index(max(scores))]
    except ValueError:
        return -1


def cuts_rows_at_a_mark(x):
    cut = []
    for row in (x > 0).long().tolist():
        cut.append(row[: row.index(1)] if 1 in row else row)
    return cut


def drops_repeated_rows(x):
    kept = []
    for row in (x > 0).long().tolist():
        if row not in kept:
            kept.append(row)
    return kept


def pairs_all_rows(x):
    return [10 * first + second for first, second in itertools.product(range(len(x)), repeat=2)]


def mixes_ints_and_floats(x):
    numbers = [row[0].item() if row[0] > 0 else 0 for row in x]
    return torch.tensor(numbers), x.new_tensor(numbers), torch.tensor([n for n in numbers if n > 100])


def queues_numpy_values(x):
    array = x.double().numpy()
    rows = collections.deque(array, maxlen=2)
    return torch.tensor(collections.deque([array[0, 0], array[1, 1]])), torch.tensor(rows)


def repeats_strings(x):
    return "s" * (x.sum() > 0), (x > 0).numpy().sum() * "#"


def has_none_in_a_key(x):
    return len({(None if row[0] > 0 else 1, int(row.argmax())) for row in x})


def marks_pixels(x):
    image = (x > 0).to(torch.uint8)[None].numpy()
    image[image == 1] = 255
    return image.tolist()


PROGRAMS = [
    counts_prefixes,
    keeps_the_best_tuples,
    merges_prefixes,
    picks_a_row_or_none,
    cuts_rows_at_a_mark,
    drops_repeated_rows,
    pairs_all_rows,
    mixes_ints_and_floats,
    queues_numpy_values,
    repeats_strings,
    has_none_in_a_key,
    marks_pixels,
]


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")
@pytest.mark.parametrize("program", PROGRAMS)
def test_as_in_eager(program):
    agree(program, matrices)


class Meter:
    def __init__(self):
        self.recent = collections.deque(maxlen=3)


class Logger:
    def __init__(self):
        self.meters = collections.defaultdict(Meter)
        self.history = None

    def __call__(self, x):
        if self.history is None or len(x) == 6:
            self.history = collections.defaultdict(list)
        self.history["rows"].append(len(x))
        for row in x:
            self.meters["loss"].recent.append(row[0].item())
        return sum(self.meters["loss"].recent), len(self.history["rows"])


def test_queues_and_default_dicts_become_state():
    logger, reference = Logger(), Logger()
    compiled = ab.jit(logger, backend="torch")
    for (x,) in matrices():
        assert compiled(x) == pytest.approx(reference(x))
        assert list(logger.meters["loss"].recent) == pytest.approx(list(reference.meters["loss"].recent))
    assert logger.meters["loss"].recent.maxlen == 3 and logger.history["other"] == []


def test_a_queue_is_state_of_a_saved_program(tmp_path):
    class Window:
        recent = None

        def __call__(self, x):
            self.recent = self.recent or collections.deque(maxlen=2)
            self.recent.append(x.sum())
            return sum(self.recent)

    ab.capture(Window(), torch.ones(2)).save(tmp_path / "window.abp")
    program = ab.load(tmp_path / "window.abp", backend="torch")
    assert [program(np.ones(size, np.float32)).item() for size in (1, 2, 4)] == [1, 3, 6]


class Replay:
    def __init__(self):
        self.memory, self.position = [], 0

    def __call__(self, x):
        for row in x:
            if len(self.memory) < 5:
                self.memory.append(None)
            self.memory[self.position] = row, row * 2
            self.position = (self.position + 1) % 5
        return [torch.stack(column) for column in zip(*self.memory)]


def test_a_buffer_whose_slots_begin_as_none():
    agree(Replay(), matrices, captures=None)


def merges_intervals(x):
    merged = []
    for interval in sorted(x.tolist()):
        if merged and interval[0] <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], interval[1])
        else:
            merged.append(interval)
    return merged


def changes_a_row_that_it_has_kept(x):
    rows, kept = x.tolist(), []
    if x[0, 0] > 2:
        kept.append(rows[0])
    rows[0].append(3)
    return kept


def indexes_by_the_last_tokens(x):
    table, context, total = torch.arange(81).view(9, 9), (), 0
    for token in x[:, 0].tolist():
        context = (*context, token)[-2:]
        if len(context) == 2:
            total = total + table[context]
    return total


@pytest.mark.parametrize("program", [merges_intervals, changes_a_row_that_it_has_kept, indexes_by_the_last_tokens])
def test_rows_and_tuples_of_integers(program):
    rows = [[[1, 3], [7, 8], [2, 5]], [[4, 6], [0, 1], [5, 8], [1, 2]]]
    agree(program, lambda: [(torch.tensor(each),) for each in rows], captures=None)


def test_a_tuple_of_run_time_length_does_not_index_as_a_list_would():
    def program(x, count):
        index = ()
        for axis in range(count.item()):
            index += (axis,)
        return x[index]

    with pytest.raises(ab.CaptureError):
        ab.jit(program, backend="torch")(torch.eye(3), torch.tensor(2))
