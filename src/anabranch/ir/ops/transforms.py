"""Marks and requests for `autodiff` and `batching`. No back end sees them."""

from __future__ import annotations

from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.types import BOOL, ListType, TensorType, Type


@primitive(view=True)
def detach(c: Checks, x: TensorType, *, keeps_flag: bool = False) -> Type:
    """`x`, through which no gradient passes.

    With `keeps_flag`, views of it require grad if `x` does, as those that PyTorch takes under `no_grad` do.
    """
    return x


@primitive(view=True)
def watch(c: Checks, x: TensorType, *, leaf: bool = False) -> Type:
    """`x` as a variable of its own, for `gradient` to refer to. Two of these are never merged.

    With `leaf` it stands for `x.requires_grad_()`, so what is computed from it requires grad outside the graph too.
    """
    return x


@primitive()
def requires_grad(c: Checks, x: TensorType) -> Type:
    """Whether `x` depends, on the path that ran, on an input that requires grad or on a leaf."""
    return BOOL


@primitive(view=True)
def tap(c: Checks, x: TensorType, number: Type, probes: ListType) -> Type:
    """`x`, whose gradient trades places with that item of the gradient of `probes`: see `autodiff.history`."""
    return x


@primitive()
def keep_history(c: Checks, value: TensorType, old: TensorType) -> Type:
    """`value`, whose gradient goes to `old`, of the same shape: the result of an untracked write."""
    return value


@primitive(many=True)
def gradient(c: Checks, *operands: TensorType, outputs: int, flags: bool = False) -> list[Type]:
    """Operands: the outputs, a cotangent for each, then the inputs. Gives a gradient for each input.

    With `flags`, as many bools follow: whether the outputs depend on that input, on the path that ran.
    """
    expect(0 < 2 * outputs < len(operands), "a gradient needs outputs, cotangents and inputs")
    inputs = operands[2 * outputs :]
    return [*inputs, *(BOOL for _ in inputs if flags)]


@primitive(many=True)
def custom_gradient(
    c: Checks, *operands: Type, outputs: int, inputs: int, callee: str, flags: bool = False
) -> list[Type]:
    """Operands: outputs, inputs, then saved values. Gives copies of the outputs, with a backward pass of their own.

    The function `callee` takes a cotangent for each output and the saved values, and gives a gradient for each input.
    With `flags`, the cotangents and the gradients are each followed by as many bools, false for those that are None.
    """
    return list(operands[:outputs])


@primitive(effect=True, many=True)
def checkpoint(c: Checks, *operands: Type, callee: str, results: tuple[Type, ...]) -> list[Type]:
    """A `call` that the backward pass runs again, instead of keeping its intermediate values."""
    return list(results)


@primitive(many=True)
def batch_call(
    c: Checks, *operands: Type, callee: str, batched: tuple[bool, ...], results: tuple[Type, ...]
) -> list[Type]:
    """Call `callee` on each row of the `batched` tensors, and stack what it gives; numbers become tensors.

    `results` are the loose types of the stacked results.
    """
    c.require(None, "")
    return list(results)
