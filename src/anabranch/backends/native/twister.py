"""Lets native code draw from PyTorch's generator, once `twister.c` has been checked against this build of it.

Builds differ: some draw through a vendor's library, and the generator's layout is private. A draw that twister.c does
not reproduce becomes an opaque node, which calls PyTorch's kernel.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from anabranch.backends.native.build import link
from anabranch.backends.torch import kernels
from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import erase
from anabranch.torchlib import private

# In the order of their numbers in kernels.h and random.h. "chances" is the operation `bernoulli`.
_KINDS = ("uniform", "normal", "exponential", "bernoulli", "serial_normal", *kernels.SAMPLERS)
_KINDS += ("integer", "chances", "permutation")
_ELEMENTS = {torch.int64: 4, torch.float32: 5, torch.float64: 6, torch.float16: 7, torch.bfloat16: 8}
_TRIAL_COUNTS = (3, 16, 701)  # Below a block of normal samples, one block, and more words than the state has.
_TRIAL_PARAMETERS = {"integer": [(-3, 2**28 - 4), (0, 2**28)], "permutation": [(0, 0)]}
_BY_TENSORS = {"chances": torch.bernoulli, **kernels.SAMPLERS}
_HOSTED = -1  # `AB_HOSTED` of kernels.h.


class _Sampler(ctypes.Structure):
    """`ab_sampler` of random.h."""

    _fields_ = [("fill", ctypes.c_void_p), ("generator", ctypes.c_void_p), ("excludes_bound", ctypes.c_int)]


class _Draw(ctypes.Structure):
    """`ab_draw` of random.h."""

    _fields_ = [
        *((name, ctypes.c_int) for name in ("kind", "element")),
        *((name, ctypes.c_double) for name in ("a", "b")),
        *((name, ctypes.c_int64) for name in ("low", "high")),
        *((name, ctypes.c_void_p) for name in ("first", "second", "y")),
        ("count", ctypes.c_int64),
    ]


def _sampler(generator: torch.Generator) -> _Sampler:
    fill = ctypes.cast(link.load_shared("twister.c").ab_twister_fill, ctypes.c_void_p)
    narrow = torch.empty(64, dtype=torch.float32, device="cpu").uniform_(1, 1 + 2**-23, generator=_seeded())
    return _Sampler(fill, private.address_of_generator(generator), bool((narrow == 1).all()))


def _seeded() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(20240229)


@functools.cache
def _has_known_layout() -> bool:
    generator = _seeded()
    torch.randn(1, generator=generator, device="cpu")  # It leaves a second sample in the generator.
    state, address = generator.get_state(), private.address_of_generator(generator)
    matches = link.load_shared("twister.c").ab_twister_matches
    fits = address is not None and state.numel() == 5056
    return fits and bool(matches(ctypes.c_void_p(address), ctypes.c_void_p(state.data_ptr())))


def _trial_parameters(kind: str, chances: torch.Tensor) -> list[torch.Tensor]:
    """They reach each of a sampler's methods."""
    sizes = chances.flip(0) ** 2 * 90
    return {"binomial": [sizes.round(), chances], "gamma": [sizes], "poisson": [sizes]}.get(kind, [chances])


@functools.cache
def reproduces(kind: str, half: torch.dtype | None = None) -> bool:
    """Whether twister.c draws PyTorch's numbers, and leaves a generator where PyTorch does.

    PyTorch has changed how it draws in half precision, so each such dtype has a trial of its own.
    """
    if not _has_known_layout():
        return False
    ours, theirs = _seeded(), _seeded()
    sampler, fill = _sampler(ours), link.load_shared("twister.c").ab_twister_fill
    whole = kind in _TRIAL_PARAMETERS
    tolerance = torch.finfo(half).eps if half else 1e-5
    for dtype in [half] if half else (torch.int64 if whole else torch.float32, torch.float64):
        for a, b in [(-3, 200)] if half and whole else _TRIAL_PARAMETERS.get(kind, [(0.3, 2.0)]):
            for count in _TRIAL_COUNTS:
                chances, got = (torch.linspace(0, 1, count, dtype=dtype, device="cpu") for _ in range(2))
                given = _trial_parameters(kind, chances)
                places = given[0].data_ptr(), given[-1].data_ptr(), got.data_ptr()
                draw = _Draw(_KINDS.index(kind), _ELEMENTS[dtype], a, b, int(a), int(b), *places, count)
                fill(ctypes.byref(sampler), ctypes.byref(draw))
                if kind in _BY_TENSORS:
                    want = _BY_TENSORS[kind](*given, generator=theirs)
                else:
                    want = kernels.random(kind, a, b, (count,), dtype, torch.device("cpu"), theirs)
                if not (torch.equal(got, want) if whole else torch.allclose(got, want, rtol=tolerance, atol=1e-5)):
                    return False
    got, want = (torch.randn(3, generator=each, device="cpu") for each in (ours, theirs))
    return torch.allclose(got, want)


@functools.cache
def _default_sampler() -> _Sampler:
    return _sampler(torch.default_generator)


def generator_words() -> tuple[int, int]:
    """The `ab_generator` that stands for PyTorch's default one."""
    return ctypes.addressof(_default_sampler()), _HOSTED


def _needs_pytorch(node: Node) -> bool:
    if node.op not in (ops.random, ops.bernoulli, ops.sample):
        return False
    kind, dtype = node.attrs.get("kind", "chances"), node.result.dtype
    return not (reproduces(kind, getattr(torch, dtype.name)) if dtype.is_half else reproduces(kind))


class _Delegator(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if not _needs_pytorch(node):
            return super().node(node, operands)
        made = node.result.type

        def draw(*given: Any) -> list[torch.Tensor]:
            if node.op is not ops.random:
                return [_BY_TENSORS[node.attrs.get("kind", "chances")](*given)]
            a, b, *shape = given
            return [kernels.random(node.attrs["kind"], a, b, shape, getattr(torch, made.dtype.name), made.device)]

        (drawn,) = ops.opaque(*operands, name="a random draw", function=draw, results=(erase(made),), effect=True)
        return [ops.reshape(drawn, *(operands[2:] if node.op is ops.random else operands[0].shape))]


def with_eager_draws(module: Module) -> Module:
    """The module, with a call of PyTorch in the place of each draw that twister.c does not reproduce."""
    return _Delegator(module).run() if any(map(_needs_pytorch, module.walk())) else module
