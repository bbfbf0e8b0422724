"""Measures the generator by the bugs of `plants.py`, which it applies to copies of the source.

python tests/fuzz/planted.py

To save time, programs run on one copy that has all the bugs that are still to be found. A bug counts as found only
when a program that fails there also fails with that bug alone, and passes with none.
"""

import argparse
import contextlib
import functools
import importlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch  # noqa: F401  (loaded once, for all the child processes)

sys.path[:1] = [str(Path(__file__).parents[1])]

from fuzz.isolation import Died, Worker  # noqa: E402
from fuzz.plants import PLANTS, SOURCE  # noqa: E402

SECONDS = 10
MAY_MISS = 2  # Of those after the first.


@functools.cache
def _load(folder):
    """In a child process, which has not imported Anabranch yet."""
    sys.path.insert(1, str(folder))
    run = importlib.import_module("fuzz.run")
    assert Path(sys.modules["anabranch"].__file__).is_relative_to(folder)
    run.prepare()
    return run


class Copy:
    """The source with some bugs in it."""

    def __init__(self, names, root):
        self.folder = Path(tempfile.mkdtemp(dir=root))
        shutil.copytree(SOURCE, self.folder / "anabranch")
        for name in names:
            path = self.folder / "anabranch" / PLANTS[name].file
            path.write_text(PLANTS[name].applied(path.read_text()))
        self.worker = Worker(self._check, SECONDS)

    def _check(self, seed):
        run = _load(self.folder)
        fault = run.trial.check(seed, run.trial.Options(capture_every=0))
        return fault.kind if run.is_defect(fault) else None

    def defect(self, seed):
        """The kind of defect that this seed's program shows, or None."""
        found = self.worker(seed)
        return found.how if isinstance(found, Died) else found

    def close(self):
        self.worker.close()


def search(names, seeds, root):
    """Each bug that is found, with the first seed that shows it and the kind of defect."""
    with contextlib.ExitStack() as stack:

        def copy(names):
            return stack.enter_context(contextlib.closing(Copy(names, root)))

        clean, alone = copy([]), {name: copy([name]) for name in names}
        together = copy(alone)
        for seed in seeds:
            if not together.defect(seed) or clean.defect(seed):
                continue
            found = {name: kind for name in alone if (kind := alone[name].defect(seed))}
            for name, kind in found.items():
                alone.pop(name).close()
                yield name, seed, kind
            if not alone:
                return
            if found:
                together.close()
                together = copy(alone)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 10_000], metavar=("START", "STOP"))
    parser.add_argument("--only", nargs="+", default=list(PLANTS), choices=list(PLANTS), metavar="BUG")
    given = parser.parse_args()
    missed = list(given.only)
    with tempfile.TemporaryDirectory() as root:
        for name, seed, kind in search(given.only, range(*given.seeds), root):
            print(f"{name:30} seed {seed:<6} {kind}", flush=True)
            missed.remove(name)
    print(
        f"found {len(given.only) - len(missed)} of {len(given.only)}", *(f"missed {name}" for name in missed), sep="\n"
    )
    return int(next(iter(PLANTS)) in missed or len(missed) > MAY_MISS)


if __name__ == "__main__":
    sys.exit(main())
