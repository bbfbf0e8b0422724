"""NumPy on run-time numbers and tensors, and arrays as arguments, results and state."""

import copy

import numpy as np
import pytest
import torch

import anabranch as ab

TABLE = np.linspace(0, 1, 8, dtype=np.float32)


def require_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, (tuple, list)):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            require_same(*pair)
    elif isinstance(want, (np.ndarray, np.generic, torch.Tensor, float)):
        assert getattr(got, "dtype", None) == getattr(want, "dtype", None) and np.shape(got) == np.shape(want)
        np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol=1e-5, atol=1e-6)
    else:
        assert got == want


def outcome(function, args):
    try:
        return function(*args), args
    except (ValueError, IndexError, TypeError, RuntimeError) as error:
        return next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins"), args


def agree(function, calls, backend="torch"):
    compiled = ab.jit(function, backend=backend)
    for args in calls:
        want = outcome(function, copy.deepcopy(args))
        require_same(outcome(compiled, args), want)
    assert compiled.captures == 1, compiled.recaptures


def arrays():
    generator = np.random.default_rng(0)
    return [(generator.normal(size=(rows, 3)), n) for rows, n in ((2, 1), (5, 3), (4, 2), (2, 7))]


def on_numbers(a, n):
    size = np.prod(a.shape)
    found = np.sqrt(n), np.float32(2) * n, np.exp(-n / 4) > 0.5, int(np.ceil(n / 2)), np.maximum(n, 2), np.int32(n) + 1
    return found, torch.ones(size) * np.log(n), np.sqrt(n) * torch.ones(2), [0] * np.int64(n), np.clip(n, 2, 3)


def arithmetic(a, n):
    b = a.astype(np.float32)
    return b * 2 + n, b * np.float64(2), -a @ a.T, (a > 0) & (a < 1), abs(a) ** n, a // 2, b / TABLE[:3], a + [1, 2, 3]


def reductions(a, n):
    return a.sum(), a.mean(0), np.max(a, axis=1, keepdims=True), a.argmin(), (a > 0).sum(), a.std(), (a > 0).any(1)


def by_numpy(a, n):
    inverse = np.linalg.inv(a.T @ a + np.eye(3))
    return (
        np.linalg.norm(a),
        inverse,
        np.where(a > 0),
        np.concatenate([a, a]),
        np.arange(n),
        np.sort(a),
        np.add.reduce(a),
    )


def indexing(a, n):
    return a[n], a[n, 0], a[:, ::-1] + 0, a[a > 0], a[np.argsort(a[:, 0])], TABLE[n], a[None, ..., 1], a[[0, 1]]


def shapes(a, n):
    return a.shape, a.ndim, a.size, len(a), a.dtype == np.float64, a.reshape(n, -1), a.ravel(), np.expand_dims(a, 0)


def python_values(a, n):
    text = f"{a[0, 0]:.2f} {a[0]} {a.sum()!r:.12}"
    kinds = isinstance(a, np.ndarray), isinstance(a[0, 0], float), np.isscalar(a[0, 0])
    return text, kinds, a.tolist(), a[0, 0].item(), max(a[0]), round(a[0, 0], 2), [row.sum() for row in a]


def writes(a, n):
    a[0] = n
    row = a[1]
    row *= 2
    a[a < 0] = 0
    a[:, 1:] += a[:, :-1]
    np.add.at(a, (0, 0), 1)
    np.sqrt(a, out=a)
    a[0].sort()
    return row


def new_array_is_written(a, n):
    counts, fixed = np.zeros(n, dtype=int), np.empty(2)
    fixed.fill(1)
    for step in range(n):
        counts[step // 2] += 1
        fixed[0] += a[0, 0]
    return counts, fixed


def with_tensors(a, n):
    x = torch.from_numpy(a)
    x.numpy()[0, 0] = n
    x[1].mul_(2)
    made = torch.tensor(a), torch.FloatTensor(a), torch.tensor(a.sum()), torch.tensor([a[0, 0], 1.0]), x[a > 0]
    return made, np.exp(x), np.asarray(x) + 1, x * a, np.shape(x)[0], torch.tensor(np.float64(1))


def in_a_loop(a, n):
    rate, total, history = np.float64(1), 0, []
    while rate * n > 0.3:
        rate, total, a = rate * 0.5, total + a[0, 0], a / 2
        history.append(a.max().item())
    return rate, total, a, np.mean(history), np.array(history)


def by_position(a, n):
    for i, j in np.ndindex(a.shape):
        a[i, j] += i - j
    a.T.flat[n] = 5
    flat = a.flat
    return sum(i * value for (i, _), value in np.ndenumerate(a)), next(flat), list(flat), a.flat[-1], a.flat[::2]


def mismatch(a, n):
    return a + np.ones(n)


def bad_cast(a, n):
    b = np.arange(n)
    b += 0.5


def empty_list(a, n):
    return np.array([step for step in range(n - 1) if step % 2 == 0])


@pytest.mark.parametrize(
    "function",
    [on_numbers, arithmetic, reductions, by_numpy, indexing, shapes, python_values, writes, new_array_is_written]
    + [with_tensors, in_a_loop, by_position, mismatch, bad_cast, empty_list],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_same_as_numpy(function):
    agree(function, arrays())


def test_native_code_writes_to_an_array():
    agree(writes, arrays(), "native")


def test_an_argument_comes_back_as_itself():
    def double(a):
        a *= 2
        return a

    a = np.ones(3)
    assert ab.jit(double, backend="torch")(a) is a and a.tolist() == [2, 2, 2]


def test_each_call_gives_a_new_array():
    compiled = ab.jit(lambda: np.zeros(2), backend="torch")
    compiled()[0] = 1
    assert compiled().tolist() == [0, 0]


def test_two_names_for_one_array():
    def bump(a, b):
        a[0] += 1
        return b.sum()

    a = np.zeros(3)
    assert [ab.jit(bump, backend="torch")(a, other) for other in (a, a[:2], a[1:])] == [1, 2, 0]


class Buffer:
    def __init__(self):
        self.items, self.total, self.count = np.zeros((3, 2), np.float32), np.zeros(2), 0

    def add(self, x):
        self.items[self.count % 3] = x.numpy()
        self.total = self.total + x.numpy()
        self.count += 1
        return self.items.mean(0)


def test_arrays_as_state():
    ours, theirs = Buffer(), Buffer()
    compiled = ab.jit(ours.add, backend="torch")
    for x in torch.randn(5, 2):
        require_same((compiled(x), ours.items, ours.total), (theirs.add(x), theirs.items, theirs.total))
    assert compiled.captures == 1


def test_numpy_number_as_an_argument():
    agree(lambda x, rate: (x * rate, rate * 2), [(torch.ones(2), np.float32(rate)) for rate in (1, 2, 3)])


def test_an_axis_from_numpy_is_pinned():
    agree(lambda x: x.sum(int(np.log2(x.size(0)))), [(torch.ones(2, 3),)])


def test_a_tensor_that_requires_grad_has_no_array():
    with pytest.raises(RuntimeError, match="requires grad"):
        ab.jit(lambda x: (x * 2).numpy(), backend="torch")(torch.ones(2, requires_grad=True))


def test_write_through_a_view_that_numpy_made_is_refused():
    def function(a):
        a[::-1][0] = 1

    with pytest.raises(ab.CaptureError, match="view"):
        ab.jit(function, backend="torch")(np.zeros(3))


def test_a_result_whose_dtype_depends_on_the_data_is_checked():
    with pytest.raises(ab.CaptureError, match="depends on the data"):
        ab.jit(lambda a: np.emath.sqrt(a), backend="torch")(-np.ones(2))


def test_saved_program(tmp_path):
    def function(x):
        return x * np.sqrt(len(x)), x.numpy() * 2, x.numpy().sum(), torch.from_numpy(np.arange(x.size(1)))

    ab.capture(function, torch.ones(2, 3)).save(tmp_path / "program.abp")
    require_same(ab.load(tmp_path / "program.abp", backend="torch")(torch.ones(4, 3)), function(torch.ones(4, 3)))


@pytest.mark.parametrize("kind", [np.float64, np.float16, np.int32, np.uint8])
def test_a_constant_scalar_gives_its_dtype_to_a_tensor(kind):
    two = kind(2)

    def f():
        return torch.tensor(two), torch.as_tensor([[two], [two]]), torch.tensor([two, 1.0]), torch.tensor(np.sqrt(two))

    torch.testing.assert_close(ab.jit(f, backend="torch")(), f(), rtol=0, atol=0)


def test_constant_ints_add_up_in_a_run_time_loop():
    step = np.int32(2)

    def f(count):
        total = 0
        for _ in range(count):
            total += step
        return total, np.array([step] * count)

    compiled = ab.jit(f, backend="torch")
    for count in (3, 5):
        total, steps = compiled(count)
        assert (total, type(total), steps.tolist(), steps.dtype) == (2 * count, np.int32, [2] * count, np.int32)


COLUMNS, ONE = np.arange(12.0).reshape(4, 3).T, np.array(1)
MEETINGS = {
    "magnitudes": lambda x: torch.from_numpy(np.abs(np.fft.fft(x.numpy()))),
    "largest complex": lambda x: torch.tensor(np.argmax(x.numpy() * 1j)),
    "a bool is a float": lambda x: x.long() * (x.numpy().mean() > 0) + np.True_,
    "constant by columns": lambda x: torch.tensor(COLUMNS),
    "copy by columns": lambda x: torch.from_numpy(np.copy(x.numpy().T)),
    "index without axes": lambda x: x[:, ONE].add_(1).sum() + x,
    "list of bytes": lambda x: x[list(np.array([1, 0, 1], np.uint8))],
    "floats as an index": lambda x: x[np.floor(x.numpy()[0].clip(0, 1))],
    "list of arrays": lambda x: x[:, [np.array([0, 1]), (x.numpy()[0, :2] > 0) * 1]],
}


@pytest.mark.parametrize("name", MEETINGS)
def test_where_numpy_meets_pytorch(name):
    x = torch.linspace(-1, 2, 12).view(3, 4)
    found, expected = ab.jit(MEETINGS[name], backend="torch")(x.clone()), MEETINGS[name](x.clone())
    torch.testing.assert_close(found, expected, check_stride=True)


def test_an_order_that_depends_on_memory_is_refused():
    with pytest.raises(ab.CaptureError, match="lies in memory"):
        ab.jit(lambda x: x.numpy().T.copy().ravel("K"), backend="torch")(torch.ones(2, 3))


@pytest.mark.parametrize(
    "make", [lambda: np.arange(4)[::-1], lambda: np.zeros(2, np.uint16), lambda: np.ma.array([1, 2], mask=[0, 1])]
)
def test_each_call_gives_its_own_constant_array(make):
    compiled = ab.jit(make, backend="torch")
    for _ in range(3):
        found = compiled()
        np.testing.assert_array_equal(found, make(), strict=True)
        found += 1
