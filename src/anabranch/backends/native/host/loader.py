"""One compiled form of a module in this process, with what it needs from Python while it runs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import time
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from anabranch import settings
from anabranch.backends import host, timeline, tracebacks
from anabranch.backends.native.build import link
from anabranch.backends.native.compile import generate
from anabranch.backends.native.loops.buffers import COMPUTE_TYPES, words
from anabranch.ir import Location, Module, Node, TensorType, ops
from anabranch.ir.interface import patterns
from anabranch.ir.interface.arrays import from_array, without_bits
from anabranch.ir.interface.nested import mapped
from anabranch.ir.ops.inputs import COMBINATIONS

_MOST_EVENTS = 100_000
_SITE_OPS = {ops.load: 1, ops.snapshot: 2, ops.overwrite: 3}


class _Instance(ctypes.Structure):
    """`instance` of call.h."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("program", "constants", "caches", "sizes", "sites", "written")),
        *((name, ctypes.c_int64) for name in ("input_words", "result_words", "written_count")),
    ]


class _Profile(ctypes.Structure):
    """`ab_profile` of core.h."""

    _fields_ = [
        ("capacity", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("events", ctypes.c_void_p),
        ("totals", ctypes.c_void_p),
    ]


class Translation:
    """The C of a module, which is yet to be compiled. A `baseline` one is built sooner and runs a little slower."""

    def __init__(self, module: Module, defined: Collection[int], timed: bool = False, baseline: bool = False) -> None:
        began = time.perf_counter()
        self.module, self.defined, self.generated = module, defined, generate(module, timed, defined)
        self.units, self.seconds = self.generated.code.units(baseline), time.perf_counter() - began


class Version:
    """`pair` is what the function `run` of python.c takes. It keeps alive all that the code points to.

    The copies of constants that `earlier` versions have made so far serve this one too. The units `ahead` are compiled
    at the same time, for a version that is to follow.
    """

    def __init__(
        self, translation: Translation, arrays: str, earlier: Sequence[Version], ahead: Sequence[link.Unit] = ()
    ) -> None:
        module, defined, generated = translation.module, translation.defined, translation.generated
        self.module, self.defined, self.timers = module, defined, generated.code.control.timers
        program, library = generated.program, link.load(translation.units, beside=["python.c"], ahead=ahead)
        sizes: list[int] = []
        twins: dict[Any, int] = {}  # A word of a defined input that has each open size.
        for place, param in enumerate(module.main.params):
            shape = param.type.shape if isinstance(param.type, TensorType) else ()
            known = []
            for word, size in enumerate(shape, len(sizes) + 2):
                known.append(size if isinstance(size, int) else -2 - twins.get(size, -1))
                twins.update({size: word} if place in defined else {})
            if shape:
                sizes += [-1, 1 if place in defined else -1, *known]
            else:
                sizes.append(param.constant if place in defined else -1)
        constants = np.array([array.ctypes.data for array in program.constants], np.uintp)
        made = {key: copy for version in earlier for key, copy in version.copies().items()}
        caches = (ctypes.c_void_p * len(program.caches))(*map(made.get, program.caches))
        self._keys, self._caches, expected = program.caches, caches, np.array(sizes, np.int64)
        written = np.array(_written_inputs(module), np.int64)
        kinds = np.array([_site_kind(node, written.tolist()) for node in program.sites], np.int32)
        instance = _Instance(
            ctypes.addressof(ctypes.c_char.in_dll(library, "ab_entry")),
            constants.ctypes.data,
            ctypes.addressof(caches),
            expected.ctypes.data,
            kinds.ctypes.data,
            written.ctypes.data,
            len(sizes),
            sum(words(result.type) for result in module.main.results),
            len(written),
        )
        if program.caches:
            weakref.finalize(instance, _free_copies, caches, set(made.values())).atexit = False
        sites = (_site(node, arrays) for node in program.sites)
        kept = instance, constants, expected, kinds, written, caches, program.constants, tuple(earlier)
        trace = functools.partial(_traceback, list(generated.code.control.places))
        self.pair = ctypes.addressof(instance), (*sites, kept, trace)

    def copies(self) -> dict[Any, int]:
        return {key: address for key, address in zip(self._keys, self._caches, strict=True) if address}

    @contextlib.contextmanager
    def recording(self, spans: list[timeline.Span]) -> Iterator[int]:
        """Gives the address of an `ab_profile` for a run of a timed version, and reports what that recorded."""
        events, totals = np.empty((_MOST_EVENTS, 4), np.int64), np.zeros((len(self.timers), 2), np.int64)
        profile = _Profile(_MOST_EVENTS, 0, events.ctypes.data, totals.ctypes.data)
        try:
            yield ctypes.addressof(profile)
        finally:
            rows = events[: profile.count].tolist()
            spans += (timeline.Span(*self.timers[timer], *rest) for timer, *rest in rows)
            for timer, (count, duration) in zip(self.timers, totals.tolist(), strict=True):
                spans += [timeline.Span(*timer, 0, sum(rows[-1][2:]), duration, count)] if count else []


def _traceback(places: list[Location], number: int, inner: types.TracebackType | None) -> types.TracebackType | None:
    return tracebacks.through(places[number - 1], inner)


def _written_inputs(module: Module) -> list[int]:
    """Their places. Those that one handle counts through follow each other."""
    groups = dict.fromkeys(node.attrs["inputs"] for node in module.walk() if node.op in (ops.load, ops.overwrite))
    return [place for group in groups for place in group]


def _site_kind(node: Node, written: list[int]) -> tuple[int, int, int]:
    """An `ab_site` of inputs.h."""
    if node.op not in _SITE_OPS:
        return 0, 0, 0
    first = written.index(node.attrs["inputs"][0]) if "inputs" in node.attrs else 0
    return _SITE_OPS[node.op], first, COMBINATIONS.index(node.attrs.get("combine", "set"))


def _free_copies(caches: Any, borrowed: set[int]) -> None:
    own = [address for address in caches if address not in borrowed]
    link.load_shared("memory.c").ab_free_caches((ctypes.c_void_p * len(own))(*own), len(own))


def entry(parts: list[Any] | None = None) -> Callable[..., Any]:
    """The function `run` of python.c, or `fast_path` with these parts."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    return signature(("ab_python_function", link.load_shared("python.c")))(parts)


@functools.cache
def array_functions(arrays: str) -> tuple[Any, ...]:
    """What python.c needs to copy an array, pick a generator, hand a block over, note writes, and make each dtype."""
    if arrays == "numpy":
        makers = (functools.partial(_empty_array, dtype.numpy) for dtype in COMPUTE_TYPES for _ in range(2))
        return np.ascontiguousarray, _own_generator, _adopt, None, len, *makers
    import torch

    from anabranch.backends.torch.tensors import clone, note_writes

    with torch.inference_mode(False):
        models = [torch.empty((), dtype=getattr(torch, dtype.value), device="cpu") for dtype in COMPUTE_TYPES]
    helpers = clone, _generator_for_tensors, None, torch.Tensor, note_writes
    # PyTorch takes half as long again to make a tensor whose sizes come in a tuple.
    return *helpers, *(
        make for model in models for make in (functools.partial(torch.empty_like, model), model.new_empty)
    )


def _empty_array(dtype: np.dtype[Any], *shape: int) -> np.ndarray:
    return np.empty(shape, dtype)


def _adopt(owner: object, address: int, dtype: int, shape: tuple[int, ...]) -> np.ndarray:
    interface = {
        "data": (address, False),
        "typestr": list(COMPUTE_TYPES)[dtype].numpy.str,
        "shape": shape,
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(owner=owner, __array_interface__=interface))


def _own_generator() -> tuple[int, int]:
    """A seed and a counter for Philox. Where PyTorch is in use, `torch.manual_seed` makes a run repeatable."""
    torch = sys.modules.get("torch")
    if torch is None:
        return int.from_bytes(os.urandom(7), "little"), 0
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_()), 0


def _generator_for_tensors() -> tuple[int, int]:
    return _own_generator() if settings.fast_random else _twister().generator_words()


@functools.cache
def _twister() -> types.ModuleType:
    """It imports PyTorch, which a program that runs on arrays must not need."""
    from anabranch.backends.native import twister

    return twister


def with_eager_draws(module: Module) -> Module:
    """A module for tensors, whose draws are eager's on any build of PyTorch."""
    draws = any(node.op in (ops.random, ops.bernoulli, ops.sample) for node in module.walk())
    return _twister().with_eager_draws(module) if draws else module


def _as_torch(operands: list[Any], arrays: str) -> list[Any]:
    """Tensors print as PyTorch prints them, wherever it is installed."""
    if arrays == "torch":
        return mapped(lambda x: x.detach() if x.requires_grad else x, operands)
    if importlib.util.find_spec("torch") is None:
        return mapped(without_bits, operands)
    return mapped(lambda array: from_array(array if array.flags.writeable else array.copy()), operands)


def _site(node: Node, arrays: str) -> Callable[[list[Any]], tuple[Any, ...]]:
    attrs, op = node.attrs, node.op
    expected = [result.type for result in node.results]

    def visit(operands: list[Any]) -> tuple[Any, ...]:
        operands = _as_torch(operands, arrays)
        if op is ops.check:
            raise patterns.build(attrs["error"], operands)
        if op is ops.emit:
            host.deliver(attrs["channel"], patterns.build(attrs["message"], operands))
            return ()
        results = zip(attrs["function"](*operands), expected, strict=True)
        return tuple(_checked(attrs["name"], result, type_) for result, type_ in results)

    return visit


def _checked(name: str, result: Any, type_: Any) -> Any:
    """The code after an opaque node trusts its types, so a result that differs must not get there."""
    if result is None or not (isinstance(type_, TensorType) or hasattr(type_, "item")):
        return result
    if not isinstance(type_, TensorType):
        return [_checked(name, item, type_.item) for item in result]
    sizes_fit = all(
        have == want for have, want in zip(result.shape, type_.shape, strict=False) if isinstance(want, int)
    )
    if not (sizes_fit and result.ndim == type_.rank and str(result.dtype) == f"torch.{type_.dtype}" and result.is_cpu):
        raise RuntimeError(
            f"{name} gave a {result.dtype} tensor of shape {list(result.shape)}, unlike when it was captured"
        )
    return result
