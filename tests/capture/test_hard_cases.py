"""Programs that combine what is hard: state, aliases, recursion, generators and handlers under run-time control."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math

import pytest
import torch
from support import agree
from torch import nn

PROGRAMS = []


def program(source):
    PROGRAMS.append(source)
    return source


@program
def beams_as_tuples_of_lists(x):
    beams = [([0], 0.0)]
    for value in x.tolist():
        grown = [(tokens + [k], score + value * k) for tokens, score in beams for k in (0, 1)]
        beams = sorted(grown, key=lambda beam: -beam[1])[:3]
    return beams


@program
def stack_machine(x):
    stack, total = [(0, len(x))], x.new_zeros(())
    while stack:
        low, high = stack.pop()
        if high - low == 1:
            total = total * 0.5 + x[low]
        elif high > low:
            middle = (low + high) // 2
            stack += [(low, middle), (middle, high)]
    return total


@program
def swap_items_in_place(x):
    items = list(x)
    for i in range(len(items)):
        for j in range(len(items) - 1 - i):
            if items[j] > items[j + 1]:
                items[j], items[j + 1] = items[j + 1], items[j]
    return torch.stack(items)


@program
def rolling_rows(x):
    previous = list(range(len(x) + 1))
    for i, a in enumerate(x):
        row = [i + 1]
        for j, b in enumerate(x.flip(0)):
            row.append(min(previous[j + 1] + 1, row[-1] + 1, previous[j] + int(a != b)))
        previous = row
    return previous[-1]


@program
def dict_of_lists_in_a_comprehension(x):
    sides = {name: [v for v in x if test(v)] for name, test in [("up", lambda v: v > 0), ("down", lambda v: v <= 0)]}
    return {name: torch.stack(values).sum() if values else None for name, values in sides.items()}


@program
def rank_changes_in_a_loop(x):
    y = torch.outer(x, x)
    while y.dim() > 0 and y.abs().sum() > 3:
        y = y.mean(0)
    return y


@program
def dtype_changes_in_a_loop(x):
    y = x.long()
    for value in x:
        if value > 2:
            y = y / 2
    return y


@program
def best_so_far_is_none_or_a_tuple(x):
    best = None
    for i, value in enumerate(x):
        if value > 0 and (best is None or value > best[1]):
            best = (i, value)
    return best


@program
def closures_made_in_a_loop_are_called_there(x):
    total = x.sum()
    for i in range(len(x)):
        scale = functools.partial(lambda a, y: y * a + i, x[i])
        total = (scale if total > 0 else torch.cos)(total)
    return total


@program
def finally_overrides_and_runs_on_break(x):
    def inner():
        for value in x:
            try:
                if value < 0:
                    break
                if value > 5:
                    return "large"
            finally:
                print("step")
        try:
            raise ValueError
        finally:
            return "swallowed"

    return inner()


class Detailed(ValueError):
    def __init__(self, where, value):
        super().__init__(f"bad value at {where}")
        self.value = value


@program
def exception_carries_a_tensor(x):
    try:
        for i, value in enumerate(x):
            if value < 0:
                raise Detailed(i, value * 2)
    except Detailed as error:
        if len(x) == 2:
            raise RuntimeError("wrapped") from error
        return error.value, str(error)
    return None


@program
def pops_until_an_index_error(x):
    items, total = list(x), x.new_zeros(())
    try:
        while True:
            total = total * 2 + items.pop()
    except IndexError:
        return total


@program
def next_until_stop_iteration(x):
    it, found = (v * 2 for v in x if v > 0), []
    while True:
        try:
            found.append(next(it))
        except StopIteration:
            break
    return found, next((i for i, v in enumerate(x) if v < 0), -1)


def windows(x, width):
    for start in range(len(x) - width + 1):
        yield x[start : start + width]


def running_means(chunks):
    total = 0
    for count, chunk in enumerate(chunks, 1):
        total = total + chunk.mean()
        yield total / count


@program
def pipeline_of_generators(x):
    return [mean for mean in running_means(windows(x, 2))], sum(w.sum() for w in windows(x, 1))


class Countdown:
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        return self

    def __next__(self):
        if self.n <= 0:
            raise StopIteration
        self.n -= 1
        return self.n


@program
def own_iterator(x):
    return [x[i] for i in Countdown(len(x))]


def quicksort(items):
    if len(items) < 2:
        return items
    pivot, rest = items[0], items[1:]
    return quicksort([v for v in rest if v < pivot]) + [pivot] + quicksort([v for v in rest if v >= pivot])


@program
def recursion_over_lists(x):
    return quicksort(x.tolist())


def subsets(x, start, chosen, found):
    found.append(sum(chosen))
    for i in range(start, len(x)):
        chosen.append(float(x[i]))
        subsets(x, i + 1, chosen, found)
        chosen.pop()


@program
def backtracking(x):
    found = []
    subsets(x, 0, [], found)
    return found


def first_above(x, limit):
    if len(x) == 0:
        return None
    return x[0] if x[0] > limit else first_above(x[1:], limit)


@program
def recursion_gives_none_or_a_tensor(x):
    return first_above(x, 1.0), first_above(x * 2, x.mean())


def ackermann(m, n):
    return n + 1 if m == 0 else ackermann(m - 1, 1) if n == 0 else ackermann(m - 1, ackermann(m, n - 1))


@program
def recursion_in_a_loop(x):
    return [ackermann(2, i) for i in range(len(x))]


def endless(x):
    return endless(x) + 1 if x.sum() > 0 else x


@program
def endless_recursion(x):
    return endless(x)


def fill(out, low, high, depth=0):
    if high - low > 0:
        middle = (low + high) // 2
        out[middle] = depth
        fill(out[:middle], low, middle, depth=depth + 1)
        fill(out, middle + 1, high, depth + 1)


@program
def recursion_writes_through_views(x):
    fill(x, 0, len(x))


def static_depth(x, n):
    return x if n == 0 else static_depth(x.sin() if x.sum() > 0 else x, n - 1)


@program
def recursion_of_known_depth(x):
    return static_depth(x, 5), math.factorial(len(x))


@dataclasses.dataclass
class Hypothesis:
    tokens: list
    score: float


@program
def dataclasses_in_a_list(x):
    kept = []
    for i, value in enumerate(x):
        kept.append(Hypothesis([i] * (i + 1), float(value)))
    best = max(kept, key=lambda h: h.score)
    return best.tokens, [h.score for h in kept if h.score > 0]


@program
def exit_stack_and_null_context(x):
    with contextlib.nullcontext(2) as k, torch.no_grad() if x.sum() > 0 else torch.enable_grad():
        y = x * k
    return y


@program
def rounding_and_formatting_numbers(x):
    v = x[0].item()
    return (
        round(v * 1.2345, 2),
        round(v * 5.35, 2),
        round(v / 4, 2),
        int(v) // 2,
        abs(v) ** 0.5,
        f"{v:8.3e}|{len(x):<4}|",
        str(len(x)),
        divmod(v, 2),
    )


@program
def prints_a_list_of_run_time_length(x):
    found = [int(v) for v in x if v > 0]
    print(found, len(found), sep="|")


@program
def counts_by_a_run_time_key(x):
    counts = {}
    for value in x:
        key = int(value) % 2
        counts[key] = counts.get(key, 0) + 1
    return counts


@program
def tuple_grows_in_a_run_time_loop(x):
    states = ()
    for _ in range(len(x)):
        x = x.sin()
        states += (x,)
    return torch.stack(states), x in [x], len(states)


@program
def squeezes_and_sizes_under_try(x):
    try:
        return x.view(-1, 2).squeeze(0).shape
    except RuntimeError:
        return x.item() if len(x) == 1 else int(x)


@program
def flags_and_strings_as_state_of_a_loop(x):
    mode, seen, label = "idle", False, None
    for value in x:
        if mode == "idle" and value > 0:
            mode, label = "run", f"from {float(value)}"
        elif mode == "run" and value < 0:
            mode, seen = "stop", True
    return mode.upper(), seen is True, label


@program
def nested_function_state_and_while_else(x):
    def counter():
        count = 0

        def step(by):
            nonlocal count
            count += by
            return count

        return step

    first, second, i = counter(), counter(), 0
    while i < len(x):
        if (first if x[i] > 0 else second)(i + 1) > 4:
            break
        i += 1
    else:
        return -first(0)
    return first(0), second(0)


@program
class modes_change_inside(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, momentum=None)
        self.blocks = nn.ModuleList(nn.Linear(1, 1) for _ in range(12))

    def forward(self, x):
        y = torch.cat([x, x * 2])[:, None]
        self.norm.train(bool(x.sum() > 0))
        for i in range(len(self.blocks)):
            y = getattr(self.blocks, str(i))(y)
        for block in reversed(self.blocks[:3]):
            y = block(y)
        return self.norm(y + x.repeat(2)[:, None])


@program
def one_of_two_lists_is_spread_zipped_and_unpacked(x):
    pair = [x, x * 2]
    for _ in range(len(x) - 1):
        first, second = pair
        pair = [a + b for a, b in zip(pair, reversed([second, torch.add(*pair) - first]))]
    return pair, [i for i, _ in enumerate(pair if x.sum() > 0 else [1])], dict(zip("ab", pair))


@program
def deep_copy_of_a_deque_shares_nothing(x):
    window = collections.deque([x * 2], maxlen=3)
    copy.deepcopy(window)[0].zero_()
    return window[0]


@program
def class_pattern_on_an_attribute_of_some_paths(x):
    thing = Countdown(1)
    if x.sum() > 0:
        thing.extra = x
    match thing:
        case Countdown(extra=y):
            return y
    return None


@program
def moving_a_missing_key(x):
    collections.OrderedDict(a=x).move_to_end("a" if x.sum() > 0 else "b", last=False)


@program
def negative_label_smoothing_is_ignored(x):
    return nn.functional.cross_entropy(x[None], x.softmax(0)[None], label_smoothing=-0.5)


@program
class private_nested_function(nn.Module):
    def forward(self, x):
        def __double(y):
            return y * 2

        return __double(x)


@program
class ring_buffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=2)
        self.pair, self.mode, self.best = (0, None), "cold", float("-inf")

    def forward(self, x):
        self.recent.append(x.mean())
        self.pair = (self.pair[0] + 1, x if x.sum() > 0 else self.pair[1])
        self.best = max(self.best, x.max().item())
        if self.mode == "cold" and self.best > 3:
            self.mode = "warm"
        return sum(self.recent), self.mode, self.pair


@program
class attribute_made_on_the_first_call(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None)
        self.log = {"sizes": [], "last": None}

    def forward(self, x):
        if not hasattr(self, "total"):
            self.total = torch.zeros(())
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(len(x)).float()
        self.total += x.sum()
        self.log["sizes"].append(len(x))
        self.log["last"] = x
        return x * self.table[: len(x)] + self.total


@program
class parameters_are_walked_and_written(nn.Module):
    def __init__(self):
        super().__init__()
        self.fast, self.slow = nn.Linear(1, 2), nn.Linear(1, 2)
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Identity()})
        self.scales = nn.ParameterList([nn.Parameter(torch.full((), k + 1.0)) for k in range(3)])

    def forward(self, x):
        for target, source in zip(self.slow.parameters(), self.fast.parameters()):
            target.data.mul_(0.5).add_(source.data, alpha=0.5)
        y = self.heads["a" if x.sum() > 0 else "b"](self.slow(x[:, None]))
        return (
            y * self.scales[len(x) % 3],
            sum(p.square().sum() for p in self.parameters()),
            next(self.parameters()).dtype,
        )


@program
class stock_layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        self.decoder = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)
        self.eval()

    def forward(self, x):
        memory = self.encoder(self.lstm(x[:, None])[0][None])
        y = memory[:, :1]
        while y.shape[1] < len(x):
            mask = nn.Transformer.generate_square_subsequent_mask(y.shape[1])
            y = torch.cat([y, self.decoder(y, memory, tgt_mask=mask)[:, -1:]], 1)
        return y


@program
def distributions(x):
    normal = torch.distributions.Normal(x, 2.0)
    return normal.log_prob(x * 2), torch.distributions.Categorical(logits=x).entropy()


def test_modules_are_built_after_torch_compile_has_run():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    agree(lambda x: nn.Softmax(0)(x))


@pytest.mark.parametrize("source", PROGRAMS, ids=lambda source: source.__name__)
def test_matches_eager(source):
    agree(source() if isinstance(source, type) else source)
