"""Compares the strides of results with eager's, on the samples of `op_db` with their axes in other orders.

python tests/torchlib/strides.py [pattern of names] [samples of each entry]
"""

import random
import re
import sys
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from torchlib import databases
from torchlib.compare import flatten_call, replace, tensors_in

import anabranch as ab


def reordered(x, choices, channels_last):
    if x.layout is not torch.strided or x.dim() < 2:
        return x
    order = [0, *range(2, x.dim()), 1] if channels_last else choices.sample(range(x.dim()), x.dim())
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def layouts(tree):
    """An axis with one element may have any stride."""
    dense = [x for x in tensors_in(tree) if x.layout is torch.strided and x.numel()]
    return [[(size, stride) for size, stride in zip(x.shape, x.stride()) if size > 1] for x in dense]


def differences(entry, samples=2):
    """Each sample runs as it is, channels-last, and in a random order. Those with the most axes are taken."""
    choices = random.Random(databases.name_of(entry))
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        calls = list(databases.operator_calls(entry, torch.float32, False, False))
        choices.shuffle(calls)
        calls.sort(key=lambda call: -min(3, max(map(len, layouts(call[1:])), default=0)))
        for function, args, kwargs in calls[:samples]:
            run, leaves = flatten_call(function, args, kwargs, False)
            compiled = ab.jit(run, backend="torch")
            for change in (torch.clone, lambda x: reordered(x, choices, True), lambda x: reordered(x, choices, False)):
                given = replace(leaves, torch.Tensor, change)
                try:
                    want = run(*replace(given, torch.Tensor, torch.clone))
                except RuntimeError:
                    continue
                try:
                    got = compiled(*given)
                except ab.CaptureError:
                    break
                if layouts(got) != layouts(want):
                    shown = [[f"{list(x.shape)}{x.stride()}" for x in tensors_in(tree)] for tree in (given, want, got)]
                    yield "{} give {}, not {}".format(*map(" ".join, (shown[0], shown[2], shown[1])))


if __name__ == "__main__":
    pattern, count = [*sys.argv[1:], "", ""][:2]
    for entry in databases.load_databases()[0]:
        name = databases.name_of(entry)
        if re.search(pattern, name) and databases.applies(entry, torch.float32, False):
            try:
                found = list(differences(entry, int(count or 2)))
            except Exception as error:
                found = [repr(error)]
            if found:
                print(f"{name} ({len(found)}): {found[0][:260]}", flush=True)
