"""Hands the runtime a LAPACK that the process has loaded: PyTorch's, whose results are eager's, or else NumPy's."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

import numpy as np

_ROUTINES = "potrf getrf getrs trsm geqrf orgqr gelsy syevd gesdd".split()
# How libraries name a routine, each with the bytes of its integers.
_SPELLINGS = {"{}_": 4, "scipy_{}_64_": 8, "{}_64_": 8, "scipy_{}_": 4}
_THREAD_CONTROLS = ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads_Local")


class Table(ctypes.Structure):
    """`ab_lapack` of lapack.h."""

    _fields_ = [
        ("routines", ctypes.c_void_p * (2 * len(_ROUTINES))),
        ("integer_bytes", ctypes.c_int64),
        ("thread_controls", ctypes.c_void_p * 2),
    ]


def _addresses(library: ctypes.CDLL, names: list[str]) -> tuple[int | None, ...]:
    """All of them, or none."""
    found = [getattr(library, name, None) for name in names]
    return () if None in found else tuple(ctypes.cast(each, ctypes.c_void_p).value for each in found if each)


@functools.cache
def table_of(path: str) -> Table | None:
    """The LAPACK in a loaded library, or in one that it depends on."""
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return None
    for spelling, width in _SPELLINGS.items():
        if found := _addresses(library, [spelling.format(kind + name) for name in _ROUTINES for kind in "sd"]):
            return Table(found, width, _addresses(library, list(_THREAD_CONTROLS)))
    return None


def libraries() -> list[str]:
    """Those that may have one, the best first."""
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    found = [*Path(torch).with_name("lib").glob("libtorch_cpu.*")] if torch else []
    return [str(path) for path in (*found, *Path(np.linalg.__file__).parent.glob("_umath_linalg*.so"))]


def configure(runtime: ctypes.CDLL) -> None:
    """It is called for each program that needs a LAPACK, since PyTorch may have been imported meanwhile."""
    table = next(filter(None, map(table_of, libraries())), None)
    runtime.ab_use_lapack(table and ctypes.byref(table))
