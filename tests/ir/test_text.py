"""The printer, the parser and the verifier, on graphs built by hand."""

import collections
import dataclasses
import enum
import math
import random

import numpy as np
import pytest
import torch

from anabranch.ir import BOOL, INT, Builder, DType, ListType, Location, TensorType, ops, structure
from anabranch.ir.interface import patterns
from anabranch.ir.interface.patterns import MISSING, Choice, ClassRef, Const, Formatted, Leaf, Object, Repeated, Text
from anabranch.ir.parser import MAX_NESTING, ParseError, parse_module, parse_pattern
from anabranch.ir.printer import Printer
from anabranch.ir.verify import InvalidGraph, verify

VECTOR = TensorType(DType.float32, (None,))


def sample():
    with Builder() as builder:

        def halve(x):
            return [ops.slice_(x, 0, x.size(0) // 2, 1, axes=(0,))]

        def main(x, n, mask):
            x.name, n.name = "x", 'a "name"\n'
            builder.location = Location(__file__, 1, "inner", Location('odd "file"\n.py', 3, "outer"))
            weight = ops.constant(value=np.ones((3, 4), np.float32), dtype=DType.float32, device="cpu")
            small = ops.constant(value=np.array([0.1, -0.0, math.inf], np.float32), dtype=DType.float32, device="cpu")
            structure.require(n >= 0, ValueError, "n is ", n, " # not a comment")
            builder.location = None

            def body(i, x, items):
                (x,) = structure.branch(i < 3, lambda: [ops.concat(x, small, axis=0)], lambda: [x * -1e-30])
                return [x, ops.list_append(items, x)]

            x, items = structure.count_up(n, [x, ops.list_new(item=VECTOR)], body)
            (half,) = ops.call(x, callee="odd name", results=(VECTOR,))
            return [half, items, ops.to_device(weight, device="cuda:0"), ops.undefined(type=BOOL), mask]

        structure.function("odd name", [VECTOR], halve)
        structure.function("main", [VECTOR, INT, TensorType(DType.bool, ())], main)
    return builder.module


@pytest.mark.parametrize("exact", [False, True])
def test_text_parses_back(exact):
    module, printer = sample(), Printer(exact=exact)
    parsed = parse_module(printer.module(module), printer.objects)
    verify(parsed, pure=True)
    for old, new in zip(module.walk(), parsed.walk(), strict=True):
        assert new.location == (old.location if exact else None)
        assert (new.op, new.fallible) == (old.op, old.fallible)
        if old.op is ops.constant:
            assert new.attrs["value"].tobytes() == old.attrs["value"].tobytes()
        new.location = old.location
    assert str(parsed) == str(module)
    assert [param.name for param in parsed.main.params] == ["x", 'a "name"\n', None]


def test_text_shows_the_source_line():
    assert f'# {__file__}:1  """The printer, the parser' in str(sample())


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Box:
    low: int
    high: int


CONSTANTS = [None, True, -3, 2**70, -(2**900), -0.0, 1e300, -math.inf, 'é\ud800"', b"\0\xff", 1j, (1, ("a",)), ()]
CONSTANTS += [MISSING, ..., range(3), slice(1, None), frozenset([1]), torch.int8, torch.device("cpu"), torch.Size([2])]


@pytest.mark.parametrize("value", CONSTANTS, ids=lambda value: type(value).__name__)
def test_constants_parse_back(value):
    found = parse_pattern(Printer().pattern(Const(value))).value
    assert type(found) is type(value) and repr(found) == repr(value)


def test_patterns_parse_back_to_stand_ins():
    box = Object(ClassRef.of(Box), (), (("low", Leaf(0)), ("high", Const(Colour.BLUE))))
    text = Text((Const("x="), Formatted(Leaf(0), "r", ">4")))
    items = [box, Choice(1, (Const(None), Repeated(Leaf(2)))), text, patterns.sequence(torch.Size, [Leaf(0)])]
    items += [patterns.sequence(torch.return_types.max, [Leaf(0), Leaf(1)]), patterns.sequence(slice, [Leaf(0)] * 3)]
    pattern = patterns.sequence(collections.deque, items)
    got = patterns.build(parse_pattern(Printer().pattern(pattern)), [7, 1, [4, 5]])
    assert repr(got) == repr(patterns.build(pattern, [7, 1, [4, 5]]))
    assert type(got[0]) is not Box and type(got[3]) is torch.Size and type(got[4]) is torch.return_types.max


@pytest.mark.parametrize(
    "text",
    [
        'class("A", "eval", ()){}',
        'class("A", "object", ("x=print(1)",)){}',
        'class("A", "object", ("__class__",)){}',
        'member("A", "", (("__init__", 1),), "__init__")',
        'torch_dtype("load")',
        "print{}",
        "dict{1}",
        "$0",
        'format(_0, "x", "")',
    ],
)
def test_a_pattern_names_no_code(text):
    with pytest.raises(ParseError):
        parse_pattern(text)


@pytest.mark.parametrize(
    "text",
    [
        "function main {" + "probe() {" * 5000,
        "function main(%0: " + "list<" * 5000,
        "function main(%0: int(" + "positive(" * 5000,
        "function main { emit(message=<" + "each(" * 5000,
        "function main { emit(message=" + "(" * 5000,
    ],
    ids=range(5),
)
def test_nesting_is_limited(text):
    with pytest.raises(ParseError, match=f"limit of {MAX_NESTING}"):
        parse_module(text)


HEAD = "function main(%x: float32[s0], %n: int(i1), %c: bool) {\n"
FAULTS = {
    "not defined at this point": "if(%c) { %y: float32[s0] = neg(%x) yield } else { yield } yield %y",
    "has 2 operands, not 1": "%y: float32[s0] = relu(%x, %x) yield",
    "is no TensorType": "%y: float32[s0] = neg(%n) yield",
    "its attributes are": "%y: float32[s0] = flip(%x) yield",
    "attribute log is no proper bool": '%y: float32[s0] = softmax(%x, axis=0, log="1") yield',
    "attribute device": '%y: int64[s0] = iota!(%n, device="cpu\\"; x") yield',
    r"is float64\[s0\], not float32": "%y: float64[s0] = neg(%x) yield",
    "a loose type": "%y: float32[?] = neg(%x) yield",
    "a condition is a bool": "if(%n) { yield } else { yield } yield",
    "1 regions, not 2": "if(%c) { yield } yield",
    "a side yields": "%y: bool = if(%c) { yield %c } else { yield %n } yield",
    "the body yields": "%y: bool = loop(%c, %c) (%p: bool) { yield %p } yield",
    "no such function": 'call!(callee="other", results=()) yield',
    "the arguments": 'call!(%x, callee="main", results=()) yield',
    "no such result": "store(%x, result=0) yield",
    "reads value 1 of 1": "check!(%c, %n, error=<ValueError{_1}>) yield",
    "no storages": "write(%x, %x, tracked=True) yield",
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_names_the_fault(message):
    with pytest.raises(InvalidGraph, match=message):
        verify(parse_module(f"{HEAD}{FAULTS[message]} }}"), pure=True)


def test_the_verifier_shows_the_node():
    module = sample()
    node = next(node for node in module.walk() if node.op is ops.list_append)
    node.results[0].type = ListType(INT)
    with pytest.raises(InvalidGraph, match=r"list<int> = list_append\("):
        verify(module)


def test_damaged_text_is_refused_or_well_formed():
    printer, generator = Printer(exact=True), random.Random(0)
    pieces = printer.module(sample()).replace("(", " ( ").replace(")", " ) ").replace(",", " , ").split(" ")
    outcomes = collections.Counter()
    for _ in range(1500):
        changed = list(pieces)
        for _ in range(generator.randint(1, 2)):
            place = generator.randrange(len(changed))
            changed[place : place + generator.randint(0, 2)] = generator.sample(pieces, generator.randint(0, 1))
        try:
            verify(parse_module(" ".join(changed), printer.objects))
            outcomes["accepted"] += 1
        except (ParseError, InvalidGraph) as error:
            outcomes[type(error)] += 1
    assert len(outcomes) == 3
