"""What differs between releases of Python follows the release that is running."""

import dataclasses
import functools
import itertools
import operator
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch
from support import agree

import anabranch as ab

SUMS = [[0.1] * 10, [1e16, 1.0, -1e16], [1.0, 1e100, 1.0, -1e100], [1e308, 1e308, -1.0], [-0.0], [float("inf"), 1.0]]


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_sums_of_floats_round_as_pythons_do(backend):
    def sums(values, n):
        return sum(values), sum(values, 0.5), sum([1e16, n, values[0], n, -1e16]), sum([n, n > 0])

    compiled = ab.jit(sums, backend=backend)
    for values in SUMS:
        assert repr(compiled(values, 3)) == repr(sums(values, 3))


def test_a_sum_of_numbers_and_tensors():
    agree(lambda x: (sum([0.1, x[0].item(), x, 0.3]), sum(x), sum([[1], [2]], []), sum(x.tolist(), x)))


def test_sizes_compare_as_tuples():
    agree(lambda x: (x.shape == (1,), (2,) != x.shape, x.shape < (3,), x.shape >= x[1:].shape))


@dataclasses.dataclass
class Reading:
    count: int
    value: object


def test_dataclasses_compare_as_pythons_do():
    def compared(x):
        first, nan = x[:1], x[0].item() * float("nan")
        whole = Reading(1, nan)
        return Reading(len(x), first) == Reading(2, first * 1), Reading(1, first) != Reading(1, -first), whole == whole

    agree(compared)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_partial_in_a_class_binds_as_pythons_does():
    class Holder:
        count = functools.partial(lambda *given: len(given), 1)

    holder = Holder()
    agree(lambda x: x * holder.count(2))


@since(12)
def test_batches():
    agree(lambda x: ([sum(batch) for batch in itertools.batched([x, x * 2, x * 3], 2)], len(x).is_integer()))


@since(14)
def test_placeholders_and_newer_keywords():
    halve = functools.partial(torch.div, functools.Placeholder, 2)

    def newer(x):
        between = functools.partial(lambda *given: given, functools.Placeholder, 1, functools.Placeholder, 2)
        pairs = list(map(operator.add, x.tolist(), [1.0, 2.0], strict=True))
        return halve(x), between(x, 3, 4), pairs, functools.reduce(operator.mul, x, initial=2), operator.is_none(x)

    agree(newer)


def defined(text, folder):
    (folder / "program.py").write_text(textwrap.dedent(text))
    return runpy.run_path(str(folder / "program.py"))["program"]


@since(12)
def test_type_parameters(tmp_path):
    text = """
        def program[T](x: T) -> T:
            def twice[U](y: U) -> U:
                return y * 2
            return twice(x) if x.sum() > 0 else x
    """
    agree(defined(text, tmp_path))


@since(14)
def test_annotations_that_name_nothing(tmp_path):
    text = """
        import dataclasses

        @dataclasses.dataclass
        class Pair:
            first: Unknown
            second: Unknown = None

        def program(x: Unknown) -> Unknown:
            @dataclasses.dataclass
            class Inner:
                value: Unknown

            def twice(y: Unknown):
                return y * 2

            return Pair(twice(Inner(x).value))
    """
    program = defined(text, tmp_path)
    agree(program)
    assert ab.capture(program, torch.ones(1))(torch.ones(2)).first.tolist() == [2, 2]


@since(13)
def test_a_function_typed_at_the_prompt():
    typed = """
        import torch, anabranch as ab
        def double(x):
            return x * 2 if x.sum() > 0 else x

        print(ab.jit(double, backend="torch")(torch.ones(1)))
    """
    done = subprocess.run([sys.executable, "-i"], input=textwrap.dedent(typed), capture_output=True, text=True)
    assert "tensor([2.])" in done.stdout, done.stderr
