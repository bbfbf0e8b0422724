"""Where NumPy's values meet lists, dicts, handlers and state."""

import copy
import enum
import statistics
import types

import numpy as np
import pytest
import torch

import anabranch as ab

NAMES = {0: "a", 1: "b", 2: "c", 3: "d"}


def writes_to_parts(a):
    first, second = np.split(a, 2)
    second -= first
    for part in np.array_split(a, np.array(3)):
        part += len(part)
    left, _ = np.hsplit(a.reshape(2, -1), [1])
    a *= 2
    return a, left.sum()


def adds_an_array_to_a_list(a):
    totals, constants = [1.0, 2.0], [1.0, 2.0]
    totals += a[:2]
    constants += np.ones(2)
    return totals, constants


def scales_a_list(a):
    weights = a.tolist()
    weights /= np.sum(weights)
    others = a.tolist()
    others *= np.full(1, 2.0)
    return weights, others


def averages(a):
    try:
        return np.average(a, weights=a > 0)
    except ZeroDivisionError:
        return None


def checks_closeness(a):
    try:
        np.testing.assert_allclose(a, abs(a))
    except AssertionError:
        return "negative"
    return "close"


def inverts_or_explains(a):
    try:
        return np.linalg.inv((a[:4] > 0).reshape(2, 2) * 1.0)
    except np.linalg.LinAlgError:
        return "singular"
    except Exception:
        return "other"


def formats_a_vector(a):
    for value in (torch.from_numpy(a), a, a.sum().item()):
        try:
            text = f"{value:d}"
        except (TypeError, ValueError) as error:
            text = type(error).__name__
    return text


def uses_scalars_as_keys(a):
    signs, counts, order = np.sign(a).astype(int), {}, []
    for sign in signs:
        counts[sign] = counts.get(sign, 0) + 1
        if sign not in order:
            order.append(sign)
    return NAMES[a[:4].argmax()], len(set(signs)), counts.get(-1), order


def ignores_warnings(a):
    with np.errstate(all="ignore"):
        return np.arcsinh(np.arccosh(a))


def picks_by_a_filtered_list(a):
    return a[np.array([place for place, value in enumerate(a.tolist()) if value > 0])]


def narrows_numbers(a):
    return torch.tensor((a * 100).astype(int).tolist(), dtype=torch.int8)


def stacks_ragged_rows(a):
    return torch.tensor([a[: 1 + (value > 2)].tolist() for value in a.tolist()])


def summarises(a):
    return statistics.mean(a.tolist()), statistics.median(a.tolist()), statistics.mean(a.astype(int).tolist())


PROGRAMS = [
    writes_to_parts,
    adds_an_array_to_a_list,
    scales_a_list,
    averages,
    checks_closeness,
    inverts_or_explains,
    formats_a_vector,
    uses_scalars_as_keys,
    ignores_warnings,
    picks_by_a_filtered_list,
    narrows_numbers,
    stacks_ragged_rows,
    summarises,
]


def described(value):
    if isinstance(value, (tuple, list)):
        return type(value), [described(item) for item in value]
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor, float)):
        return type(value), np.asarray(value).dtype, repr(np.round(np.asarray(value), 6).tolist())
    return type(value), value


def outcome(function, a):
    try:
        return described(function(a))
    except (IndexError, ValueError, RuntimeError) as error:
        return type(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("program", PROGRAMS)
def test_as_in_eager(program):
    compiled = ab.jit(program, backend="torch")
    for values in ([0.5, -1.0, 0.25, 1.0], [3.0, 1.0, 2.0, 5.0, 1.0, 6.0], [-1.0, -0.5, -1.0, -0.25]):
        assert outcome(compiled, np.array(values)) == outcome(program, np.array(values))
    assert compiled.captures == 1


def test_a_write_to_one_of_a_list_of_views_that_numpy_made_is_refused():
    def program(a):
        np.dsplit(a, 2)[0][...] = 0

    with pytest.raises(ab.CaptureError, match="made a view of"):
        ab.jit(program, backend="torch")(np.ones((1, 1, 2)))


def test_a_slice_that_an_earlier_call_kept_follows_its_array():
    state = types.SimpleNamespace(buffer=np.zeros(4), head=None)

    @ab.jit(backend="torch")
    def add(a):
        if state.head is None:
            state.head = state.buffer[1:3]
        state.buffer += a
        return state.head.sum()

    assert [add(np.ones(4)) for _ in range(3)] == [2, 4, 6]


def test_an_array_that_is_kept_and_returned_is_one_object():
    state = types.SimpleNamespace(weights=np.zeros(2))

    @ab.jit(backend="torch")
    def step(gradient):
        state.weights = state.weights - gradient
        return state.weights

    assert all(step(np.ones(2)) is state.weights for _ in range(3))


def appends_digits(state, x):
    state.text += str(int(x.argmax()))


def names_the_best(state, x):
    before = state.text
    if x[0] > 0:
        state.text = f"best_{x[0].item():.2f}.pt"
    return before, state.text.__class__


def buffers_lines(state, x):
    state.lines.append(f"loss {x[0].item():.3f}")
    if len(state.lines) == 3:
        state.text = "\n".join(state.lines)
        state.lines.clear()


@pytest.mark.parametrize("program", [appends_digits, names_the_best, buffers_lines])
def test_a_string_that_one_call_formats_the_next_can_read(program):
    ours = types.SimpleNamespace(text="", lines=[])
    theirs, compiled = copy.deepcopy(ours), ab.jit(lambda x: program(ours, x), backend="torch")
    torch.manual_seed(0)
    for x in torch.randn(7, 3):
        assert compiled(x) == program(theirs, x) and ours == theirs
    assert compiled.captures == 1


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_mean_of_floats_is_rounded_once(backend):
    compiled = ab.jit(lambda x: statistics.mean(x.tolist()), backend=backend)
    draws = np.random.default_rng(0)
    rows = [(draws.normal(size=size) * 10.0 ** draws.integers(-9, 9, size)).tolist() for size in range(2, 40)]
    for row in [[1e30, 1.0, -1e30], [0.1] * 10, [0.1] * 3, [float("inf"), 1.0], *rows]:
        assert compiled(torch.tensor(row, dtype=torch.float64)) == statistics.mean(row)
    with pytest.raises(ab.CaptureError, match="range of a float"):
        compiled(torch.tensor([1e308, 1e308], dtype=torch.float64))


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize(
    "change", [lambda a: np.nan_to_num(a, copy=False), lambda a: np.clip(a, 0, 1, a), lambda a: a.cumsum(0, None, a)]
)
def test_a_call_that_writes_without_naming_out(change, backend):
    def run(wrap):
        kept, given = np.array([2.0, -1.0, np.nan]), np.array([3.0, 0.5, np.nan])

        def f(a):
            own = a * 2
            for each in (own, kept):
                change(each)
            twice = a * 2
            change(a)
            return own, twice

        return *wrap(f)(given), kept, given

    np.testing.assert_array_equal(run(lambda f: ab.jit(f, backend=backend)), run(lambda f: f))


def test_capture_does_not_write_to_a_record():
    records = np.zeros(2, [("reward", "f4")])

    def f(x):
        records[0]["reward"] = 1.0

    with pytest.raises(ab.CaptureError):
        ab.jit(f, backend="torch")(torch.ones(1))
    assert records[0]["reward"] == 0


@pytest.mark.parametrize("other", [enum.IntEnum("Level", "LOW HIGH").HIGH, type("Rate", (float,), {})(2), range(2)])
def test_only_plain_numbers_take_the_dtype_of_the_array(other):
    a = np.ones(2, np.float32)
    np.testing.assert_array_equal(ab.jit(lambda a: a * other, backend="torch")(a), a * other, strict=True)


def test_a_tensor_times_a_complex64_is_refused():
    with pytest.raises(ab.CaptureError, match="complex64"):
        ab.jit(lambda x: x * np.complex64(1j))(torch.ones(1))
