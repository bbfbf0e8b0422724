"""Runs random programs compiled and eagerly, and shrinks those that differ.

python tests/fuzz/compare.py --count 3000 --backend torch
python tests/fuzz/compare.py --count 300 --backend native --sanitize
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "corpus")]

from fuzz import programs  # noqa: E402
from observe import is_explicit, leaves, observe, require_same, snapshot, state_of  # noqa: E402

import anabranch as ab  # noqa: E402

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=undefined"


class Fault(NamedTuple):
    kind: str  # "refused" is an honest CaptureError. Any other kind is a defect.
    detail: str


def load(text: str, folder: Path) -> type:
    path = folder / f"program_{len(os.listdir(folder))}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(text, str(path), "exec"), vars(module))
    return module.Program


def run_once(run, target, arguments):
    """What a call shows, and what shows after writing to each tensor it was given or gave: that reveals aliases."""
    results = []
    seen = observe(lambda *args: results.append(run(*args)) or results[0], arguments, target)
    for step, x in enumerate(leaves([arguments, results]), 1):
        if isinstance(x, torch.Tensor) and all(step or size < 2 for size, step in zip(x.shape, x.stride())):
            x.add_(step % 3 - 0.5)
    return seen, snapshot([arguments, results, state_of(target)])


def compare(make, backend: str, reference_calls, calls) -> Fault | None:
    reference, target = make(), make()
    compiled = ab.jit(target, backend=backend)
    for number, (theirs, ours) in enumerate(zip(reference_calls, calls, strict=True)):
        (want, want_after), (got, got_after) = run_once(reference, reference, theirs), run_once(compiled, target, ours)
        if isinstance(got.error, ab.CaptureError):
            return Fault("refused", str(got.error))
        # The test of an `assert` may itself index out of range, with a message that is PyTorch's.
        own = want.error and is_explicit(want.error) and not isinstance(want.error, IndexError)
        if type(got.error) is not type(want.error) or (own and got.error.args != want.error.args):
            frames = traceback.format_exception(got.error)[-3:] if got.error else []
            return Fault(f"raised {type(got.error).__name__}", f"call {number}: not {want.error!r}\n{''.join(frames)}")
        parts = {
            name: (getattr(got, name), getattr(want, name)) for name in ("printed", "result", "arguments", "state")
        }
        for name, pair in {**parts, "aliases": (got_after, want_after)}.items():
            try:
                require_same(*pair, 1e-9, f"call {number} {name}")
            except AssertionError as error:
                return Fault(f"wrong {name}", str(error))
    return None


def gradients(run, arguments):
    """Of a weighted sum of the results and the arguments."""
    sources = [x.clone().requires_grad_() for x in arguments[:3]]
    given = [x * 1 for x in sources]
    with contextlib.redirect_stdout(io.StringIO()):
        outputs = [y for y in leaves([run(*given, arguments[3]), given]) if isinstance(y, torch.Tensor)]
    loss = sum((y * torch.arange(k, k + y.numel()).view(y.shape)).sum() for k, y in enumerate(outputs, 1))
    return torch.autograd.grad(loss, sources, materialize_grads=True, retain_graph=True)


def compare_gradients(make, backend: str, calls) -> Fault | None:
    """Each call starts from new state, and those that eager cannot differentiate are left out."""
    target = make()
    compiled = ab.jit(target, backend=backend)
    for number, arguments in enumerate(calls):
        try:
            want = gradients(make(), arguments)
        except Exception:
            continue
        new = make()
        target.total, target.count, target.last, target.history = new.total, new.count, new.last, new.history
        try:
            require_same(gradients(compiled, arguments), want, 1e-9, f"call {number} gradient")
        except ab.CaptureError as error:
            return Fault("refused", str(error))
        except Exception as error:
            return Fault(f"gradient {type(error).__name__}", "".join(traceback.format_exception(error)[-3:]))
    return None


def check(block: programs.Block, seed: int, backend: str, folder: Path, grad: bool = False) -> Fault | None:
    make = load(programs.source(block), folder)
    if grad:
        return compare_gradients(make, backend, programs.calls(seed))
    return compare(make, backend, programs.calls(seed), programs.calls(seed))


def shrink(block: programs.Block, fault: Fault, *how) -> tuple[programs.Block, Fault]:
    while True:
        for candidate in programs.smaller(block):
            try:
                found = check(candidate, *how)
            except SyntaxError:  # A `break` that has lost its loop.
                continue
            if found and found.kind == fault.kind:
                block, fault = candidate, found
                break
        else:
            return block, fault


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--shrink", type=int, default=2, help="how many faults of each kind to shrink and show")
    parser.add_argument("--refusals", action="store_true", help="shrink the programs that are refused, too")
    parser.add_argument("--grad", action="store_true", help="compare gradients")
    parser.add_argument("--sanitize", action="store_true", help="run the C under AddressSanitizer and UBSan (GCC)")
    options = parser.parse_args()
    if options.sanitize and os.environ.get("ANABRANCH_CFLAGS") != SANITIZERS:
        compiler = os.environ.get("CC", "cc")
        preload = [
            subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        settings = {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0", "ANABRANCH_CFLAGS": SANITIZERS}
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **settings})
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        for seed in range(options.start, options.start + options.count):
            block = programs.generate(seed)
            fault = check(block, seed, options.backend, Path(name), options.grad)
            counts[fault.kind if fault else "same"] += 1
            if fault and counts[fault.kind] <= options.shrink and (fault.kind != "refused" or options.refusals):
                block, fault = shrink(block, fault, seed, options.backend, Path(name), options.grad)
                print(
                    f"seed {seed}: {fault.kind}: {fault.detail}", *programs.lines(block, "    "), sep="\n", flush=True
                )
            elif fault:
                print(f"seed {seed}: {fault.kind}: {fault.detail.splitlines()[0]}", flush=True)
            if counts.total() % (50 if options.backend == "torch" else 5) == 0:
                print(dict(counts), flush=True)
    print(f"{options.count} programs on {options.backend}: {dict(counts)}")
    return int(bool(counts.keys() - {"same", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
