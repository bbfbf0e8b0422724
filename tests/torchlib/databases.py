"""Checks torchlib against PyTorch's own `op_db` and `module_db`. Run with --help for the options."""

from __future__ import annotations

import argparse
import collections
import copy
import dataclasses
import math
import random
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from torchlib.compare import Options, Outcome, Status, compare, replace, tensors_in

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
UNSPECIFIED = ("empty", "new_empty", "resize")  # Their elements are.
ANY_TIE = ("topk", "kthvalue", "mode")  # PyTorch does not say which of equal elements these point to.
# Eager's float32 gradient is further from the float64 one than the default allows.
TOLERANCES = {"logcumsumexp": 1e-2}
SPECIAL = (math.nan, math.inf, -math.inf, 0.0)
OTHER_DTYPES = (torch.float64, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.bool)
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def load_databases() -> tuple[list[Any], list[Any]]:
    """Importing PyTorch's test code freezes the flags of `torch.backends` and sets the seed. Neither may last."""
    with mock.patch.object(torch.backends, "disable_global_flags"), torch.random.fork_rng(devices=[]):
        from torch.testing._internal import common_methods_invocations as operators
        from torch.testing._internal.common_modules import module_db
    # The entries that draw random numbers seed themselves. `compare` does that, outside the compiled call.
    operators.wrapper_set_seed = _unseeded
    return list(operators.op_db), list(module_db)


def _unseeded(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def is_random(entry: Any) -> bool:
    seeded = "wrapper_set_seed" in getattr(getattr(entry.op, "__code__", None), "co_names", ())
    return seeded and "attention" not in entry.name


def name_of(entry: Any) -> str:
    return entry.full_name if hasattr(entry, "full_name") else entry.name


def describe(args: Any, kwargs: Any) -> str:
    def show(x: Any) -> str:
        if isinstance(x, torch.Tensor):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"
        return f"({', '.join(map(show, x))})" if isinstance(x, (tuple, list)) else repr(x)

    return ", ".join([*map(show, args), *(f"{key}={show(value)}" for key, value in kwargs.items())])


def operator_calls(entry: Any, dtype: torch.dtype, grad: bool, errors: bool) -> Iterator[Call]:
    if errors:
        samples = [each.sample_input for each in entry.error_inputs("cpu")] if entry.error_inputs_func else []
    else:
        samples = entry.sample_inputs("cpu", dtype, requires_grad=grad)
    for sample in samples:
        has_ties = entry.name in ANY_TIE and sample.input.unique().numel() < sample.input.numel()
        function = (lambda *args, **kwargs: entry.op(*args, **kwargs)[0]) if has_ties else entry.op
        yield function, (sample.input, *sample.args), sample.kwargs


def module_calls(entry: Any, dtype: torch.dtype, grad: bool) -> Iterator[Call]:
    for training in (False, True):
        for sample in entry.module_inputs_func(entry, device="cpu", dtype=dtype, requires_grad=grad, training=training):
            if sample.forward_input is not None:
                module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                module, given = module.to(dtype).train(training), sample.forward_input
                if entry.is_lazy:
                    module(*given.args, **given.kwargs)
                yield module, given.args, given.kwargs


def resized(call: Call, choices: random.Random) -> Call:
    """The call with one axis of one tensor, or every axis of that size, made empty, of size 1, or longer."""
    function, args, kwargs = call
    axes = [(x, axis) for x in tensors_in((args, kwargs)) if x.layout is torch.strided for axis in range(x.dim())]
    axes = [(x, axis) for x, axis in axes if x.size(axis)]
    if not axes:
        return call
    (chosen, at), everywhere = choices.choice(axes), choices.random() < 0.5
    old = chosen.size(at)
    new = choices.choice([0, 1, old + 1])

    def change(x: torch.Tensor) -> torch.Tensor:
        picked = [axis for axis in range(x.dim()) if x.size(axis) == old] if everywhere else [at] * (x is chosen)
        for axis in picked if x.layout is torch.strided else ():
            x = x.index_select(axis, torch.arange(new) % old)
        return x

    return function, *replace((args, kwargs), torch.Tensor, change)


def with_special(call: Call, value: float, choices: random.Random) -> Call:
    """The call with this value in one element of one of its float tensors."""
    function, args, kwargs = call
    floats = [x for x in tensors_in((args, kwargs)) if x.layout is torch.strided and x.is_floating_point()]
    chosen = choices.choice([x for x in floats if x.numel()] or [None])

    def change(x: torch.Tensor) -> torch.Tensor:
        if x is not chosen:
            return x
        changed = x.detach().clone(memory_format=torch.contiguous_format)
        changed.view(-1)[choices.randrange(x.numel())] = value
        return changed.requires_grad_(x.requires_grad)

    return function, *replace((args, kwargs), torch.Tensor, change)


def with_dtype(call: Call, dtype: torch.dtype, choices: random.Random) -> Call:
    """The call with one of its tensors converted. A tensor of indices gets only an integer type."""
    function, args, kwargs = call
    dense = [x for x in tensors_in((args, kwargs)) if x.layout is torch.strided]
    chosen = choices.choice([x for x in dense if x.is_floating_point() or not dtype.is_floating_point] or [None])

    def change(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(dtype).requires_grad_(x.requires_grad and dtype.is_floating_point) if x is chosen else x

    return function, *replace((args, kwargs), torch.Tensor, change)


def check_entry(
    entry: Any,
    options: Options,
    dtype: torch.dtype = torch.float32,
    limit: int | None = None,
    errors: bool = False,
    resize: bool = False,
    special: bool = False,
    mixed: bool = False,
) -> list[Outcome]:
    """The outcome of each sample, or of a seeded choice of `limit` of them."""
    is_module = hasattr(entry, "module_cls")
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = (
            module_calls(entry, dtype, options.grad)
            if is_module
            else operator_calls(entry, dtype, options.grad, errors)
        )
        calls = list(source)
    calls = calls if limit is None or len(calls) <= limit else random.Random(0).sample(calls, limit)
    choices = random.Random(name_of(entry))
    calls = [resized(call, choices) for call in calls for _ in range(3)] if resize else calls
    calls = [with_special(call, value, choices) for call in calls for value in SPECIAL] if special else calls
    if mixed:
        calls = [call for call in calls if len(tensors_in(call[1:])) > 1 or is_module]
        calls = [with_dtype(call, other, choices) for call in calls for other in OTHER_DTYPES]
    options = dataclasses.replace(options, values=not entry.name.startswith(UNSPECIFIED))
    if options.grad and dtype is torch.float32 and entry.name in TOLERANCES:
        options = dataclasses.replace(options, tolerance=TOLERANCES[entry.name])
    outcomes = []
    for function, args, kwargs in calls:
        outcome = compare(function, args, kwargs, options, copy.deepcopy(function) if is_module else None)
        outcomes.append(Outcome(outcome.status, f"{outcome.detail[:400]} <- {describe(args, kwargs)[:300]}"))
    return outcomes


def applies(entry: Any, dtype: torch.dtype, grad: bool) -> bool:
    if hasattr(entry, "module_cls"):
        return dtype in entry.dtypes
    return dtype in entry.supported_dtypes("cpu") and (not grad or entry.supports_autograd)


def table(results: dict[str, dict[str, Status]], limit: int | None) -> str:
    lines = [
        "From every sample." if limit is None else f"From at most {limit} samples of each entry (`--samples`).",
        "",
    ]
    for group, statuses in results.items():
        lines += [f"### {group}", "", "| Outcome | Count | Entries |", "|---|---|---|"]
        for status in sorted(set(statuses.values())):
            names = sorted((name for name in statuses if statuses[name] is status), key=str.lower)
            shown = ", ".join(f"`{name.replace('nn.functional.', 'F.')}`" for name in names)
            lines.append(f"| {status.name} | {len(names)} | {shown} |")
        lines.append("")
    return "\n".join(lines)


def read_table(text: str) -> dict[str, dict[str, Status]]:
    results: dict[str, dict[str, Status]] = {}
    for section in TABLE.findall(text)[0].split("### ")[1:]:
        rows = re.findall(r"^\| (\w+) \| \d+ \| (.*) \|$", section, re.MULTILINE)
        results[section.splitlines()[0]] = {
            re.sub(r"^F\.", "nn.functional.", name): Status[status]
            for status, names in rows
            for name in re.findall("`(.+?)`", names)
        }
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="regular expressions for the entries to run; all by default")
    parser.add_argument("--backend", default="torch", choices=["torch", "native"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", choices=["operators", "modules"])
    parser.add_argument("--grad", action="store_true", help="compare gradients too")
    parser.add_argument("--errors", action="store_true", help="run the inputs that eager rejects instead")
    parser.add_argument("--numbers", action="store_true", help="make int and float arguments run-time values")
    parser.add_argument("--autocast", action="store_true", help="call under torch.autocast")
    parser.add_argument("--resize", action="store_true", help="change a size of each sample at random")
    parser.add_argument("--special", action="store_true", help="put a NaN, an infinity or a zero into each sample")
    parser.add_argument("--mixed", action="store_true", help="give one tensor of each sample another dtype")
    parser.add_argument("--samples", type=int, help="at most this many for each entry")
    parser.add_argument("--show", default="error_type", choices=[status.name for status in Status])
    parser.add_argument("--table", type=Path, help="the Markdown file whose table to update with the entries that ran")
    given = parser.parse_args()
    dtype, options = getattr(torch, given.dtype), Options(given.backend, given.grad, given.numbers, given.autocast)
    operators, modules = load_databases()
    groups = {
        "Deterministic operators": [entry for entry in operators if given.only != "modules" and not is_random(entry)],
        "Random operators": [entry for entry in operators if given.only != "modules" and is_random(entry)],
        "Modules": [] if given.only == "operators" or given.errors else modules,
    }
    results: dict[str, dict[str, Status]] = collections.defaultdict(dict)
    for group, entries in groups.items():
        for entry in entries:
            name = name_of(entry)
            if not applies(entry, dtype, given.grad) or not any(
                re.fullmatch(each, name) for each in given.names or [".*"]
            ):
                continue
            changes = given.errors, given.resize, given.special, given.mixed
            outcomes = check_entry(entry, options, dtype, given.samples, *changes)
            if outcomes:
                results[group][name] = worst = max(outcome.status for outcome in outcomes)
                shown = [outcome for outcome in outcomes if outcome.status is worst >= Status[given.show]]
                for outcome in shown[: 5 if given.names else 1]:
                    print(f"{worst.name} {name} ({len(shown)} of {len(outcomes)}): {outcome.detail}", flush=True)
    for group, statuses in results.items():
        counts = collections.Counter(statuses.values())
        print(f"{group}: {', '.join(f'{counts[status]} {status.name}' for status in Status)}, of {len(statuses)}")
    if given.table:
        text = given.table.read_text()
        kept = read_table(text) if given.names or given.only else {}
        merged = {group: kept.get(group, {}) | results.get(group, {}) for group in groups}
        given.table.write_text(TABLE.sub(lambda _: table(merged, given.samples), text))
    return any(status > Status.refused for statuses in results.values() for status in statuses.values())


if __name__ == "__main__":
    sys.exit(main())
