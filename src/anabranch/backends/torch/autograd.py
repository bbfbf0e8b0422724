"""Makes a compiled program one node of PyTorch's autograd graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anabranch import autodiff
from anabranch.autodiff.opaque import decode, encode, leaves, mapped, owning, paired
from anabranch.backends.host import Commit, Runner
from anabranch.ir import Module, ops
from anabranch.torchlib import private

Compile = Callable[[Module], Runner]


def differentiable(module: Module, wanted: Sequence[bool], compile: Compile, written: Sequence[int] = ()) -> Runner:
    """A runner whose results carry gradients to the `wanted` inputs. Its tensors share memory with nothing.

    `written` are the inputs that the caller changes after the run, so that the backward pass needs copies.
    """
    parts = autodiff.split(module, wanted)
    if parts is not None:
        return _Differentiable(module, wanted, compile, written, parts)
    plain = compile(module)
    return lambda inputs, commit=None: mapped(_fresh, list(plain(inputs, commit)))


def _fresh(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.detach() if value.requires_grad else value).clone()


def _requires_grad(value: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in leaves(value))


@dataclass(eq=False)
class _Run:
    """What one call leaves for its backward pass, besides the tensors that autograd saves."""

    program: _Differentiable
    inputs: list[Any]
    commit: Commit | None
    results: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # The differentiable results, with True for each tensor.
    logs: Sequence[Any] = ()
    residuals: Sequence[Any] = ()
    versions: list[int] = field(default_factory=list)
    borrowed: Sequence[tuple[Tensor, int]] = ()  # The inputs that native lists may point into, with their addresses.
    graphs: list[Any] = field(default_factory=list)  # Of the opaque calls that have effects.

    def current_versions(self) -> list[int]:
        return [private.version(x) for x in leaves(self.inputs) if isinstance(x, Tensor)]


class _Differentiable:
    def __init__(
        self, module: Module, wanted: Sequence[bool], compile: Compile, written: Sequence[int], parts: autodiff.Split
    ) -> None:
        self.module, self.wanted, self.compile, self.written, self.parts = module, wanted, compile, written, parts
        forward: Any = compile(parts.forward)
        self.first_residual = parts.results + parts.logs + len(parts.outputs)
        residuals = parts.forward.main.results[self.first_residual :]
        self.is_tensor = [value.is_tensor for value in residuals]
        # Native code can keep its lists to itself, where the backward pass is native too.
        has_lists = any(x.is_list for x in residuals)
        self.holds = has_lists and hasattr(forward, "hold") and hasattr(self.backward, "hold")
        self.forward: Runner = forward.hold(self.first_residual) if self.holds else forward
        used = {node.op for node in module.walk()}
        self.calls_python = ops.opaque in used
        self.has_custom = ops.custom_gradient in used  # Such a backward function may give a constant or a saved tensor.
        self.flat_inputs = not any(parts.inputs.values())
        self.pullbacks: dict[tuple[bool, ...], Runner] = {}

    @functools.cached_property
    def backward(self) -> Runner:
        return self.compile(self.parts.backward)

    @functools.cached_property
    def pullback(self) -> Module:
        return autodiff.pullback(self.module, self.wanted)

    def __call__(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        # The caller's lists may change before the backward pass.
        inputs = [mapped(lambda item: item, x) if type(x) is list else x for x in inputs]
        for place in self.written:
            inputs[place] = mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs[place])
        run = _Run(self, inputs, commit)
        tensors = iter(CompiledGraph.apply(run, *leaves([inputs[place] for place in self.parts.inputs])))
        results, run.results, run.commit = run.results, [], None
        for place, shape in zip(self.parts.outputs, run.outputs, strict=True):
            if shape is True:
                results[place] = next(tensors)
            elif shape is not False:
                results[place] = mapped(lambda present: next(tensors) if present else None, shape)
        return results

    def gradients(self, run: _Run, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Any]:
        """One for each tensor that went to `apply`."""
        rest = iter(cotangents)
        seeds = [
            value
            for shape, depth in zip(run.outputs, self.parts.outputs.values(), strict=True)
            for value in encode(mapped(lambda present: next(rest) if present else None, shape), depth)
        ]
        again = torch.is_grad_enabled()
        if again:
            found = self.run_with_graph(run, seeds)
        else:
            rest = iter(saved)
            residuals = [next(rest) if tensor else x for x, tensor in zip(run.residuals, self.is_tensor, strict=True)]
            found = self.backward([*residuals, *seeds])
        if self.flat_inputs:
            gradients = [g if live else None for g, live in zip(found[::2], found[1::2], strict=True)]
        else:
            rest = iter(found)
            gradients = [
                gradient
                for place, depth in self.parts.inputs.items()
                for _, gradient in paired(run.inputs[place], decode([next(rest) for _ in range(depth + 2)]))
            ]
        if again:
            return gradients
        return mapped(_fresh, gradients) if self.has_custom else _unshared(gradients, cotangents)

    def run_with_graph(self, run: _Run, seeds: list[Any]) -> Sequence[Any]:
        """For `create_graph=True`. The residuals have no history, so this starts again from the inputs."""
        if run.versions != run.current_versions():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "with create_graph=True, a compiled call needs all of its inputs as they were"
            )
        values = [*run.inputs, *run.logs, *seeds]
        wanted = tuple(map(_requires_grad, values))
        if wanted not in self.pullbacks:
            self.pullbacks[wanted] = differentiable(self.pullback, wanted, self.compile)
        return self.pullbacks[wanted](values)


def _unshared(gradients: list[Any], others: Sequence[Any]) -> list[Any]:
    """Autograd adds in place to a gradient that it believes to own, so none may overlap another tensor."""
    spans = []
    for place, tensor in enumerate([*gradients, *others]):
        if tensor is not None and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
            spans.append((start, start + storage.nbytes(), place))
    spans.sort()
    reach = 0
    for at, (start, end, place) in enumerate(spans):
        if place < len(gradients) and (start < reach or (at + 1 < len(spans) and spans[at + 1][0] < end)):
            gradients[place] = gradients[place].clone()
        reach = max(reach, end)
    return gradients


class CompiledGraph(torch.autograd.Function):
    """Its name is what `grad_fn` and autograd's messages show."""

    @staticmethod
    def forward(ctx: Any, run: _Run, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        program, parts = run.program, run.program.parts
        if program.calls_python:
            with owning(run.graphs):
                found = program.forward(run.inputs, run.commit)
        else:
            found = program.forward(run.inputs, run.commit)
        # Copies, so that the caller may change a result in place without harm to a residual.
        run.results = mapped(_fresh, list(found[: parts.results]))
        run.logs, residuals = found[parts.results : parts.results + parts.logs], found[program.first_residual :]
        run.residuals = [None if tensor else x for x, tensor in zip(residuals, program.is_tensor, strict=True)]
        run.versions = run.current_versions()
        tracked = found[parts.results + parts.logs : program.first_residual]
        outputs = [run.results[place] if flag else None for place, flag in zip(parts.outputs, tracked, strict=True)]
        run.outputs = mapped(lambda y: y is not None, outputs)
        # The inputs are saved too, for autograd to notice a change to the memory that a residual shares with one.
        watched = [x for x in leaves([run.inputs[place] for place in parts.shared]) if isinstance(x, Tensor)]
        run.borrowed = [(x, x.data_ptr()) for x in watched] if program.holds else ()
        saved = [x for x, tensor in zip(residuals, program.is_tensor, strict=True) if tensor]
        ctx.save_for_backward(*saved, *watched)
        ctx.set_materialize_grads(False)
        ctx.run = run
        return tuple(y for y in leaves(outputs) if y is not None)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        saved, run = ctx.saved_tensors, ctx.run
        if run is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Its saved values were freed by the first "
                "backward pass: specify retain_graph=True to keep them."
            )
        if any(x.data_ptr() != address for x, address in run.borrowed):
            raise RuntimeError("the memory of a tensor needed for gradient computation was replaced after the call")
        if all(g is None for g in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        gradients = run.program.gradients(run, saved, cotangents)
        if not private.keeps_graph():
            ctx.run = None
        return None, *gradients
