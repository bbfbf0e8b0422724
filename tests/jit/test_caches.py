"""`functools.lru_cache` acts under capture as it does in eager."""

import functools
import time

import pytest
import torch
from support import agree

import anabranch as ab

ONE = torch.ones(2)


def jit(function):
    return ab.jit(function, backend="torch")


@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 2}, {"typed": True}])
@pytest.mark.parametrize("in_branch", [False, True])
def test_the_cache_and_not_the_function_gives_the_answer(options, in_branch):
    config = {"scale": 2.0}
    scale = functools.lru_cache(**options)(lambda n, shift=0: config["scale"] * n + shift)

    def scaled(x):
        return x if in_branch and x.sum() < 0 else x * scale(1) * scale(2, shift=1)

    compiled = jit(scaled)
    assert compiled(ONE)[0] == 10
    config["scale"] = 3.0
    assert compiled(ONE)[0] == 10
    scale.cache_clear()
    assert compiled(ONE)[0] == 21 and scale.cache_info().currsize == 2


def test_a_cached_tensor_is_the_caches_own():
    table = functools.cache(lambda n: torch.zeros(n))
    compiled = jit(lambda x: table(len(x)).add_(x))
    assert all(compiled(ONE) is table(2) for _ in range(3)) and table(2).tolist() == [3, 3]
    for _ in range(70):
        table.cache_clear()
        assert compiled(ONE).tolist() == [1, 1]
    assert compiled.captures == 1


@pytest.mark.parametrize("make", [lambda: 3.0, lambda: torch.full((2,), 3.0), lambda: (ONE, 1)])
@pytest.mark.parametrize("portable", [False, True])
def test_it_runs_once_and_only_in_a_branch_that_is_taken(make, portable, capsys):
    @functools.cache
    def noisy():
        print("ran")
        return make()

    def function(x):
        return noisy() if x.sum() < 0 else None

    compiled = ab.capture(function, ONE) if portable else jit(function)
    assert compiled(ONE) is None and compiled(ONE) is None and not capsys.readouterr().out
    for _ in range(3):
        torch.testing.assert_close(compiled(-ONE), make())
    assert capsys.readouterr().out == "ran\n" and (portable or compiled.captures <= 3)


def test_a_function_that_cannot_be_captured_waits_for_its_branch_too(tmp_path):
    read = functools.cache(lambda: float((tmp_path / "scale").read_text()))

    def function(x):
        return x * read() if x.sum() < 0 else x

    compiled = jit(function)
    assert compiled(ONE) is ONE
    (tmp_path / "scale").write_text("2")
    assert [compiled(-ONE)[0] for _ in range(2)] == [-2, -2] and compiled.captures == 1


def test_it_sees_what_the_call_has_done_before_it():
    config = {"scale": 1}
    scale = functools.cache(lambda: config["scale"])

    def function(x):
        config["scale"] += 1
        return x * scale()

    compiled = jit(function)
    assert [compiled(ONE)[0] for _ in range(3)] == [2, 2, 2] and config == {"scale": 4}


def test_a_failure_is_not_frozen():
    table = {}
    look = functools.cache(lambda: table["scale"])
    compiled = jit(lambda x: x * look())
    with pytest.raises(KeyError):
        compiled(ONE)
    table["scale"] = 2
    assert compiled(ONE)[0] == 2


def test_a_cache_made_inside():
    def function(x):
        @functools.cache
        def fibonacci(n):
            return x if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.lru_cache(maxsize=2)
        def noisy(n):
            print(n)
            return n * 2

        total = sum([noisy(n) for n in (1, 2, 1, 3, 2, 1.0)])
        return fibonacci(25) + total, tuple(noisy.cache_info())

    agree(function)


def test_a_cache_made_inside_with_run_time_keys():
    def function(x):
        @functools.lru_cache(None)
        def double(n):
            print(n)
            return n * 2

        return sum(double(int(value) % 2) for value in x)

    agree(function)


def test_a_tensor_is_a_key():
    weight, doubled = torch.ones(2), functools.cache(lambda tensor: tensor * 2)
    compiled = jit(lambda x: x + doubled(weight))
    assert compiled(ONE)[0] == 3
    weight.add_(1)
    assert compiled(ONE)[0] == 3


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_warning_that_is_given_once_needs_one_capture(backend, capsys):
    warn_once = functools.cache(print)

    def function(x):
        print("called")
        warn_once("always")
        if x.sum() < 0:
            warn_once("negative")
        return x + 1

    compiled = ab.jit(function, backend=backend)
    assert [compiled(x)[0] for x in (ONE, ONE, -ONE, -ONE)] == [2, 2, 0, 0]
    warn_once.cache_clear()
    compiled(ONE)
    assert capsys.readouterr().out.split() == "called always called called negative called called always".split()
    assert compiled.captures == 1


def test_such_a_warning_hides_no_refusal():
    warn_once = functools.cache(print)

    def function(x):
        if x.sum() < 0:
            warn_once("negative")
        return x + time.time()

    with pytest.raises(ab.CaptureError, match="time.time"):
        jit(function)(ONE)


@functools.lru_cache
def split_shape(shape, heads):
    if shape[-1] % heads:
        raise ValueError(f"{shape[-1]} is no multiple of {heads}")
    return [*shape[:-1], heads, shape[-1] // heads]


def test_a_cached_function_of_sizes_leaves_them_free():
    agree(lambda x: x.view(split_shape(x.shape, 2)), lambda: [(torch.ones(n, n + 1),) for n in range(100)])


def test_a_cached_function_of_sizes_and_a_setting_keeps_its_cache():
    scale = 2
    scaled = functools.cache(lambda n: n * scale)
    compiled = jit(lambda x: x * scaled(len(x)))
    assert compiled(ONE)[0] == 4
    scale = 3
    assert compiled(ONE)[0] == 4 and compiled(torch.ones(3))[0] == 9


def test_a_change_of_what_such_a_function_gave_reaches_its_cache():
    history = functools.cache(lambda n: [n])

    def function(x):
        history(len(x))[0] += 1
        return x * history(len(x))[0]

    compiled = jit(function)
    assert [compiled(ONE)[0] for _ in range(3)] == [3, 4, 5]


def test_a_key_that_is_formatted_from_a_size():
    warned = []
    draw, warn = functools.cache(lambda key: torch.rand(1)), functools.cache(lambda text: warned.append(text))

    def f(x):
        warn(f"size {len(x)}")
        return draw(f"size {len(x)}").item()

    compiled = ab.jit(f, backend="torch")
    assert len({compiled(torch.ones(size)) for size in (2, 2, 3, 2, 3)}) == 2
    assert warned == ["size 2", "size 3"]


def test_the_cache_is_filled_in_the_grad_mode_of_the_place():
    weight = torch.ones(1, requires_grad=True)
    scaled = functools.cache(lambda factor: weight * factor)

    def f():
        with torch.no_grad():
            scaled(2)
        return scaled(2)

    assert not ab.jit(f, backend="torch")().requires_grad


def test_a_program_gives_a_cached_message_once_for_each_size(capsys):
    warn = functools.cache(lambda text: print(text))

    def f(x):
        warn(f"size {len(x)}")
        return x + 1

    program = ab.capture(f, torch.ones(2))
    for size in (2, 3, 2, 3):
        program(torch.ones(size))
    assert capsys.readouterr().out == "size 2\nsize 3\n"
