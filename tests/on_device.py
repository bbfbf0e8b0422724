"""Runs the corpus and the benchmark on one device, with the installed PyTorch: python tests/on_device.py cuda"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="such as cuda, cuda:1, mps or cpu")
    parser.add_argument("--cases", nargs="+", default=[], help="only these files or cases of the corpus")
    parser.add_argument("--workloads", nargs="+", default=[], help="only these workloads")
    parser.add_argument("--subjects", nargs="+", default=["eager", "torch_compile", "jit"])
    options = parser.parse_args()
    steps = [
        ["tests/corpus/check.py", "auto", *options.cases],
        ["tests/corpus/check.py", "auto", *options.cases, "--grad"],
        ["benchmarks/everyday.py", *options.workloads, "--subjects", *options.subjects],
    ]
    failed = False
    for step in steps:
        print("$ python", *step, "--device", options.device, flush=True)
        failed |= subprocess.run([sys.executable, *step, "--device", options.device], cwd=ROOT).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
