"""Compares the random programs of a range of seeds with eager PyTorch, and shrinks those that differ.

python tests/fuzz/run.py 0 18000
python tests/fuzz/run.py 18000 20000 --backend native
"""

import argparse
import gc
import os
import re
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import torch

sys.path[:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "corpus")]

from fuzz import trial  # noqa: E402
from fuzz.compare import Fault  # noqa: E402
from fuzz.grammar import THEMES  # noqa: E402
from fuzz.isolation import Died, Worker  # noqa: E402

import anabranch as ab  # noqa: E402

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=undefined"
SECONDS = 20  # Of processor time, for one program.


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--backend", default="torch", choices=["torch", "native"])
    parser.add_argument("--themes", nargs="+", default=list(THEMES), choices=list(THEMES), metavar="THEME")
    parser.add_argument("--shrink", type=int, default=5, metavar="N", help="shrink a program for N groups of faults")
    parser.add_argument("--show", action="store_true", help="print the programs, and compare nothing")
    parser.add_argument("--capture-every", type=int, default=1, metavar="N", help="use `ab.capture` for one in N")
    parser.add_argument("--grad", action="store_true", help="compare gradients")
    parser.add_argument("--sanitize", action="store_true", help="run the C under AddressSanitizer and UBSan (GCC)")
    return parser.parse_args()


def restart_under_sanitizers():
    compiler = os.environ.get("CC", "cc")
    preload = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0", "ANABRANCH_CFLAGS": SANITIZERS}
    os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **settings})


def prepare():
    """Do once what each child process would do again, and keep the collector away from all that is loaded."""
    warnings.simplefilter("ignore")
    os.environ["ANABRANCH_BACKGROUND"] = "0"  # So that the fifth call runs specialised code.
    torch.set_num_threads(1)
    ab.jit(lambda x: x + 1, backend="torch")(torch.ones(1))
    gc.freeze()


def verdicts(seeds, options):
    """Each seed with its fault, or None."""
    with closing(Worker(lambda seed: trial.check(seed, options), SECONDS)) as check:
        for seed in seeds:
            found = check(seed)
            yield seed, Fault(*found) if isinstance(found, Died) else found


def is_defect(fault):
    return fault is not None and not fault.kind.startswith("refused")


def heading(fault):
    """What faults with one cause are likely to have in common."""
    cause = re.sub(r"\d+", "N", fault.detail.partition("\n")[0])[:130]
    return f"{fault.kind}: {cause}" if cause else fault.kind


def show_shrunk(cases, options):
    """A program that crashes or hangs is shown whole."""
    with closing(Worker(lambda case: trial.smallest(*case, options), 3 * SECONDS)) as smallest:
        for seed, fault in cases:
            found = smallest((seed, fault.kind))
            source, shrunk = (trial.draw(seed, options)[0].source(), None) if isinstance(found, Died) else found
            print(f"\nseed {seed}: {fault.kind}: {(shrunk or fault).detail}\n{source}", flush=True)


def main():
    given = parse()
    if given.sanitize and os.environ.get("ANABRANCH_CFLAGS") != SANITIZERS:
        restart_under_sanitizers()
    options = trial.Options(given.backend, tuple(given.themes), given.capture_every, given.grad)
    seeds = range(given.start, given.stop)
    if given.show:
        print(*(f"# seed {seed}\n{trial.draw(seed, options)[0].source()}" for seed in seeds), sep="\n")
        return 0
    prepare()
    counts, groups, began = Counter(), defaultdict(list), sum(os.times()[:4])
    for seed, fault in verdicts(seeds, options):
        counts[fault.kind if fault else "same"] += 1
        if fault:
            groups[heading(fault)].append((seed, fault))
        if is_defect(fault):
            print(f"seed {seed}: {heading(fault)}", flush=True)
        if counts.total() % 1000 == 0:
            print(dict(counts), flush=True)
    seconds = sum(os.times()[:4]) - began
    defects = [cases[0] for cases in groups.values() if is_defect(cases[0][1])]
    show_shrunk(defects[: given.shrink], options)
    print()
    for name, cases in sorted(groups.items()):
        print(f"{len(cases):5} {name} (seeds {' '.join(str(seed) for seed, _ in cases[:6])})")
    print(f"{len(seeds)} programs on {options.backend}, in {seconds:.0f} s of processor time: {dict(counts)}")
    return int(bool(defects))


if __name__ == "__main__":
    sys.exit(main())
