"""The files of the C runtime and how they depend on each other, so that a program compiles only what it uses."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

RUNTIME = Path(__file__).parents[1] / "runtime"
# Files are known by their bare names, so that an export can put them all into one folder.
INCLUDE_FLAGS = [f"-I{folder}" for folder in sorted(RUNTIME.iterdir()) if folder.is_dir()]
# Each .c file, with those whose functions it calls. All programs in a process share one copy of these,
PROCESS_WIDE = {
    "memory.c": [],
    "thread_pool.c": [],
    "context.c": ["thread_pool.c", "memory.c"],
    "lists.c": ["context.c"],
    "inputs.c": ["context.c"],
    "nonzero.c": ["lists.c"],
    "panels.c": ["lists.c"],
    "twister.c": [],
    "lapack.c": ["thread_pool.c"],
    "objects.c": ["lists.c"],
    "python.c": ["inputs.c", "objects.c"],
    "guards.c": ["python.c"],
}
# and each program has its own of these.
_PER_PROGRAM = {
    "matmul_f32.c": ["thread_pool.c"],
    "matmul_f64.c": ["thread_pool.c"],
    "matmul_pairs.c": ["thread_pool.c"],
    "matmul_narrow.c": ["matmul_f32.c", "matmul_pairs.c"],
    "attention.c": ["matmul_f32.c"],
    "attention_gradient.c": ["matmul_f32.c"],
    "grouped_attention.c": ["attention.c", "matmul_narrow.c"],
    "conv.c": ["matmul_f32.c"],
    "conv_depthwise.c": ["matmul_f32.c"],
    "conv_runs.c": ["matmul_f32.c"],
    "conv_product.c": ["matmul_f32.c"],
    "conv_indirect.c": ["conv_product.c", "conv_runs.c"],
    "conv_scatter.c": ["matmul_f32.c"],
    "conv_winograd.c": ["conv_indirect.c"],
    "fft_f32.c": ["thread_pool.c"],
    "fft_f64.c": ["thread_pool.c"],
    "pool.c": ["thread_pool.c"],
    "pool_gradient.c": ["thread_pool.c"],
    "random.c": ["thread_pool.c"],
    "sampling.c": ["thread_pool.c"],
    "sort.c": ["thread_pool.c"],
    "solvers.c": ["lapack.c"],
    "substitution.c": ["thread_pool.c"],
    "rotations.c": [],
    "orthogonal.c": ["lapack.c", "rotations.c"],
}


@functools.cache
def runtime_files() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(RUNTIME.glob("*/*.[ch]"))}


@functools.cache
def headers(with_python: bool = False) -> list[str]:
    return sorted(path.name for path in RUNTIME.glob("*/*.h") if with_python or path.parent.name != "python")


def libraries(called: Iterable[str]) -> list[str]:
    """Some .c files and all that they need. Each comes after those that it calls."""
    calls = PROCESS_WIDE | _PER_PROGRAM
    return list(dict.fromkeys(found for name in called for found in (*libraries(calls[name]), name)))


# Calls from Python need these. They are compiled as one file, which saves a quarter of the time.
# So their static names differ, and the first defines `_GNU_SOURCE`.
CORE = tuple(libraries(["guards.c"]))
