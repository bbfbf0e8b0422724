"""Generated programs under AddressSanitizer, which makes the allocator exact. They run in a process without PyTorch."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from native.graphs import assert_same, build, outcome
from native.test_random_kernels import random_program

from anabranch.backends import torch as reference
from anabranch.backends.native.build import compiler

FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
CHILD = """
import ctypes, pickle, sys
from anabranch.backends import native
from anabranch.backends.native.build import link
from anabranch.ir.parser import parse_module

def outcome(runner, inputs):
    try:
        return [x.copy() for x in runner(inputs)]
    except (IndexError, RuntimeError) as error:
        return type(error)

text, calls = pickle.load(sys.stdin.buffer)
runner = native.compile_module(parse_module(text), "numpy")
results = [outcome(runner, inputs) for inputs in calls]
runner.specialise(calls[0])
results.append(outcome(runner, calls[0]))
assert ctypes.CFUNCTYPE(ctypes.c_int64)(("ab_live_blocks", link.load_shared("memory.c")))() == 0
pickle.dump(results, sys.stdout.buffer)
"""


def sanitizer_library():
    asking = [*compiler.find().command, "-print-file-name=libasan.so"]
    path = subprocess.run(asking, capture_output=True, text=True, check=True).stdout.strip()
    if not os.path.isabs(path):
        pytest.skip("this compiler has no AddressSanitizer library to preload")
    return path


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_random_graph_touches_only_its_own_memory(seed):
    body, calls = random_program(seed, steps=10)
    module, calls = build(body, *calls[0]), calls[:3]
    settings = {"ANABRANCH_CFLAGS": FLAGS, "ASAN_OPTIONS": "detect_leaks=0", "ANABRANCH_HAND_OFF": str(seed % 2)}
    done = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=pickle.dumps((str(module), [[x.numpy() for x in inputs] for inputs in calls])),
        env=os.environ | settings | {"LD_PRELOAD": sanitizer_library()},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    for got, inputs in zip(pickle.loads(done.stdout), [*calls, calls[0]], strict=True):
        got = got if isinstance(got, type) else [torch.as_tensor(x) for x in got]
        assert_same(got, outcome(reference.compile_module(module), inputs))
