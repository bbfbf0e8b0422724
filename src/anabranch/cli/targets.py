"""Finds what `file.py:name` names, and its example arguments."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import numpy as np
import torch

import anabranch
from anabranch.capture.syntax.source import signature_of
from anabranch.cli import inputs
from anabranch.cli.inputs import UsageError
from anabranch.errors import Error


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    """Report a failure of the user's own code in one line, with its place."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.isfile(frame.filename)]
        own = [frame for frame in frames if frame.filename.startswith(sys.path[0]) and frame.filename != __file__]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise Error(f"{doing} failed{place}: {type(error).__name__}: {error}") from error


def _import(source: str) -> ModuleType:
    if not source.lower().endswith(".py"):
        sys.path.insert(0, os.getcwd())
        with _users_code(f"importing {source}"):
            return importlib.import_module(source)
    if not os.path.isfile(source):
        raise UsageError(f"{source}: no such file")
    path = os.path.abspath(source)
    name = os.path.basename(path)[: -len(".py")]
    name = f"{name}_" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, path))
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, os.path.dirname(path))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    with _users_code(f"importing {source}"):
        spec.loader.exec_module(module)
    return module


def _find(module: ModuleType, source: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise UsageError(f"{source} has no {name}; it has {', '.join(known) or 'no function or module'}")
        found = getattr(found, part)
    return found


def _spec(dtype: str, shape: list[int | str | None]) -> Any:
    if not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise UsageError(f"{dtype} is not a dtype: use one such as float32, int64 or bool")
    return anabranch.Spec(tuple(shape), getattr(torch, dtype))


def _as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tensors(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_as_tensors, value))
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def resolve(text: str, words: Sequence[str], example: str | None) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """The target with its positional and keyword arguments. A class is called with none, and put in eval mode."""
    source, _, name = text.rpartition(":")
    module = _import(source)
    target = _find(module, source, name)
    if isinstance(target, type):
        with _users_code(f"making {name}()"):
            target = target()
            target = target.eval() if isinstance(target, torch.nn.Module) else target
    if not callable(target):
        raise UsageError(f"{text} is of type {type(target).__name__}, not a function or a module")
    signature = signature_of(target)
    args, kwargs = _as_tensors(inputs.parse(words, list(signature.parameters), _spec))
    if example is not None:
        given = _find(module, source, example)
        with _users_code(f"{example}()"):
            given = given() if callable(given) else given
        args = [*(given if isinstance(given, tuple) else [given]), *args]
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"{name}{signature} needs example inputs that fit it: {error}") from None
    return target, args, kwargs
