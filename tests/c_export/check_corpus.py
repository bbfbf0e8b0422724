"""Exports corpus cases to C, builds each under AddressSanitizer, and compares its calls with eager's.

python tests/c_export/check_corpus.py [FILE or FILE.CASE ...]
"""

from __future__ import annotations

import re
import sys
import tempfile
import warnings
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "corpus")]

import numpy as np  # noqa: E402
from c_export.exported import SANITIZED, build, plain, run  # noqa: E402
from check import load_cases  # noqa: E402
from observe import is_explicit, leaves, observe  # noqa: E402

import anabranch as ab  # noqa: E402
from anabranch.ir.interface import matching, patterns  # noqa: E402


def flat_inputs(program, arguments):
    row = {}
    for parameter, argument in zip(program.signature.parameters, arguments, strict=False):
        matching.flatten(parameter.pattern, argument, program.input_types, row)
    return [row[place] for place in range(program.signature.arguments)]


def numbers(text):
    words = re.findall(r"-?inf|nan|True|False|-?[\d.]+(?:e[-+]\d+)?", text)
    return [float({"True": 1, "False": 0}.get(word, word)) for word in words]


def check(case, folder):
    """Numbers are compared in sorted order, and only where the result has no constants, which C does not return."""
    program, reference = ab.capture(case.target(), *case.arguments()[0]), case.target()
    with warnings.catch_warnings(record=True) as inexact:
        warnings.simplefilter("always")
        build(program, folder, SANITIZED)
    # Nested lists cannot give the sizes that follow a 0.
    calls = [call for call in case.arguments() if not any(0 in np.shape(x)[:-1] for x in leaves(call))]
    done = run(folder, *(flat_inputs(program, arguments) for arguments in calls))
    assert done.stderr == "", done.stderr
    wanted = [observe(reference, arguments) for arguments in calls]
    errors = re.findall(r"^error \d+: (.*)$", done.stdout, re.MULTILINE)
    for found, error in zip(errors, [seen.error for seen in wanted if seen.error], strict=True):
        assert found.startswith(type(error).__name__), found
        assert inexact or not is_explicit(error) or found.partition(": ")[2] == str(error), found
    printed = re.sub(r"^(error \d+:|result\S* =|\S+\.after\S* =) .*\n", "", done.stdout, flags=re.MULTILINE)
    assert inexact or printed == "".join(seen.printed for seen in wanted), printed
    constants = (part.value for part in patterns.walk(program.signature.result) if isinstance(part, patterns.Const))
    if not any(True for value in constants for _ in leaves(value)):
        found = numbers(" ".join(re.findall(r"^result\S*(?<!\.form) = (.*)$", done.stdout, re.MULTILINE)))
        expected = numbers(str([plain(leaf) for seen in wanted for leaf in leaves(seen.result)]))
        np.testing.assert_allclose(np.sort(found), np.sort(expected), rtol=case.tolerance, atol=case.tolerance)


def main():
    cases, failed = load_cases(Path(__file__).parents[1] / "corpus" / "cases", sys.argv[1:] or ["*"]), 0
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            try:
                check(case, Path(folder))
            except Exception as error:
                failed += 1
                print(f"FAIL {case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
