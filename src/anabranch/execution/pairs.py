"""Runs code that has real pairs in place of complex tensors (`passes.complex_numbers`) on the complex tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.host import Commit, Redirected, Runner
from anabranch.ir import Module
from anabranch.ir.interface.arrays import as_complex, as_pairs, map_complex
from anabranch.passes.complex_numbers import is_complex


def on_pairs(runner: Runner, module: Module) -> Runner:
    """A runner of `module`, given one of its split form."""
    params, results = ([value.type for value in values] for values in (module.main.params, module.main.results))
    if not any(map(is_complex, (*params, *results))):
        return runner

    def run(inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        originals: dict[int, tuple[Any, Any]] = {}  # What is one object as pairs is one as a complex tensor too.

        def split(z: Any) -> Any:
            pairs = as_pairs(z)
            originals[id(pairs)] = pairs, z
            return pairs

        def joined(pairs: Any) -> Any:
            return originals.setdefault(id(pairs), (pairs, as_complex(pairs)))[1]

        def converted(stores: dict[int, Any]) -> None:
            if commit is not None:
                values = map_complex(as_complex, list(stores.values()), [results[slot] for slot in stores])
                commit(dict(zip(stores, values, strict=True)))

        inner: Any = converted
        if type(commit) is Redirected:
            inner = Redirected(converted, map_complex(as_pairs, commit.targets, params))
        return map_complex(joined, runner(map_complex(split, inputs, params), inner), results)

    return run
