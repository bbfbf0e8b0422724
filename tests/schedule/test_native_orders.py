"""Random programs as native tasks in random legal orders. Set ANABRANCH_SEEDS=200 for a longer run."""

import ctypes
import os
import random

import pytest
import torch

from anabranch import settings
from anabranch.backends import native
from anabranch.backends import torch as reference
from anabranch.backends.native.build import link
from anabranch.ir import INT, Builder, DType, TensorType, ops, structure
from anabranch.ir.interface import patterns
from anabranch.schedule import hands_off_everything

MATRIX = TensorType(DType.float32, (6, 6))


def extend(rng, pool, n, depth, count):
    """Add values that read random earlier ones. Updates and appends become writes in place where liveness allows."""
    for _ in range(count):
        a, b, seed = rng.choice(pool), rng.choice(pool[-3:]), rng.random()

        def nested(*values, seed=seed):
            return extend(random.Random(seed), [*pool, *values], n, depth - 1, 3)[-1]

        match rng.choice(["product", "update", "update", "list", "row", "print", "check"] + ["loop", "if"] * depth):
            case "product":
                pool.append(ops.tanh(ops.matmul(a, b)))
            case "update":
                row = ops.reduce(b, fn="max", axes=(0,))
                pool.remove(a) if len(pool) > 2 else None
                pool.append(ops.update(a, ops.unsqueeze(row, axis=0), rng.randrange(6), 1, 1, axes=(0,), combine="add"))
            case "list":
                items = ops.list_append(ops.list_new(a, item=MATRIX), b)
                pool += [ops.list_get(ops.list_set(items, 0, -b), n % 2), ops.list_get(items, 0)]
            case "row":
                pool.append(ops.softmax(a + ops.select(b, n + rng.randrange(3), axis=0), axis=1, log=False))
            case "print":
                ops.emit(n, channel="stdout", message=patterns.Text((patterns.Const(f"{seed:.3f} "),)))
            case "check":
                structure.require(n.ne(rng.randrange(3, 6)), ValueError, f"{seed:.3f}")
            case "loop":
                pool += structure.count_up(n, [a], lambda _, x: [ops.tanh(nested(x) + x)])
            case "if":
                pool += structure.branch((n % 2).eq(0), lambda: [nested()], lambda: [a])
    return pool


def random_module(seed):
    with Builder() as builder:
        structure.function(
            "main", [MATRIX, MATRIX, INT], lambda a, b, n: extend(random.Random(seed), [a, b], n, 2, 14)[-5:]
        )
    return builder.module


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(settings, "chosen_threads", settings.chosen_threads)
    chosen, library = settings.get_num_threads(), link.load_shared("thread_pool.c")
    yield library
    library.ab_set_threads(chosen)
    library.ab_set_test_mode(hands_off_everything(), 0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ANABRANCH_SEEDS", 3))))
def test_any_legal_order_gives_the_serial_bits_text_and_error(seed, pool, monkeypatch, capsys):
    def outcome(runner, inputs):
        try:
            result = torch.stack(list(runner(inputs)))
        except (ValueError, IndexError) as error:
            result = error
        return result, capsys.readouterr().out

    monkeypatch.setenv("ANABRANCH_HAND_OFF", "1")
    module = random_module(seed)
    runner, other = native.compile_module(module), reference.compile_module(module)
    assert "after" in runner.schedule
    live = ctypes.CFUNCTYPE(ctypes.c_int64)(("ab_live_blocks", link.load_shared("memory.c")))
    before = live()
    torch.manual_seed(seed)
    for n in range(7):
        inputs = [torch.randn(6, 6), torch.randn(6, 6), n]
        settings.set_num_threads(1)
        pool.ab_set_test_mode(0, 0)
        (serial, text), (expected, expected_text) = outcome(runner, inputs), outcome(other, inputs)
        assert (type(serial), text) == (type(expected), expected_text)
        if isinstance(serial, torch.Tensor):
            torch.testing.assert_close(serial, expected, rtol=1e-2, atol=1e-2)
        for order in range(24):
            settings.set_num_threads([1, 2, 1, 8][order % 4])
            pool.ab_set_test_mode(1, order)
            found, found_text = outcome(runner, inputs)
            assert found_text == text
            assert torch.equal(found, serial) if isinstance(serial, torch.Tensor) else repr(found) == repr(serial)
    assert live() == before
