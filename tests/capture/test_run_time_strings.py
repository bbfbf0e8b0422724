"""Strings of run-time ints can be looked into, and built in loops."""

import pytest
import torch
from support import agree


def digits(n):
    text = str(n)
    return len(text), text == text[::-1], [int(c) for c in text.lstrip("-")], "0" in text, text[0]


def binary(n):
    bits = bin(abs(n))[2:]
    return bits.zfill(6), bits.count("1"), int(bits[::-1], 2), int(hex(n), 16), f"{n:05x}".upper()


def built_in_a_loop(n):
    text = ""
    while n > 0:
        text, n = chr(ord("a") + n % 26) + text, n // 26
    return text or "empty"


def joined(n):
    return " ".join(f"{i / 2:.1f}" for i in range(n % 5)), ",".join([str(i) for i in range(n % 4)]).replace(",", "; ")


def as_a_key(n):
    return {"0": "zero", "1": "one"}.get(str(n)[0]), "-" * (n % 3)


def numbered_key(n):
    names = {"a.121": 1, "a.0121": 2, "a.-0": 3, "a.-35": 4, "ax0": 5, "a.0": 6, "a.1003b": 7, "1003": 8}
    return (
        names.get(f"a.{n}"),
        names.get(f"a.{n}b"),
        names.get(str(n)),
        names.get(f"a.{n:04}"),
        names.get(f"a.1{n % 100}"),
    )


@pytest.mark.parametrize("program", [digits, binary, built_in_a_loop, joined, as_a_key, numbered_key])
def test_as_in_eager(program):
    agree(program, lambda: [(121,), (0,), (-35,), (1003,)])


def test_what_cannot_be_spelt_pins_the_argument():
    agree(lambda n: bin(n)[2:].center(9), lambda: [(5,), (6,)], captures=2)


def test_the_text_of_an_int_tensor_is_a_key():
    layers = torch.nn.ModuleDict({f"expert_{at}": torch.nn.Linear(3, 3) for at in range(3)})

    def route(x):
        return layers[f"expert_{x.argmax()}"](x), f"{x.argmin():03d}", f"{x.argmin()!r}"

    agree(route, lambda: [(row,) for row in torch.eye(3)], captures=1)
