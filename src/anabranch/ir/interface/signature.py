"""How a Python call maps to the flat inputs and results of "main"."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from anabranch.ir.interface.patterns import Pattern


@dataclass(frozen=True)
class Parameter:
    """One Python parameter. Its pattern's leaves are inputs, and a `Const` in it is a value that a call must match."""

    name: str
    kind: str  # The name of an `inspect.Parameter` kind, such as "POSITIONAL_OR_KEYWORD".
    pattern: Pattern
    has_default: bool = False
    default: Any = None


@dataclass(frozen=True)
class Update:
    """A list, dict or object among the arguments that the call changes. It gets the contents of `pattern`.

    The path is the parameter's name, then a step for each level: ("item", index or key) or ("attribute", name).
    """

    parameter: str
    path: tuple[tuple[str, Any], ...]
    pattern: Pattern  # Over the results.


@dataclass(frozen=True)
class Alias:
    """Patterns with this identity stand for a list, dict or object among the arguments. The path is as in `Update`."""

    parameter: str
    path: tuple[tuple[str, Any], ...]
    identity: int


@dataclass(frozen=True)
class Carry:
    """State that is rebound: this result of one call is that input of the next."""

    input: int
    result: int


class RequiresGrad(NamedTuple):
    """A call sets this flag of a tensor argument."""

    input: int
    during: bool  # What it is set to for the run.
    result: int | None  # What it is set to afterwards. Without one, it stays.


@dataclass(frozen=True)
class Signature:
    """The inputs are the leaves of the arguments, in order, and then the outside values: weights and state.

    Every input is named. A constant size in an input's type, and a symbol that two sizes share, must hold in a call.
    """

    parameters: tuple[Parameter, ...]
    arguments: int  # How many inputs come from arguments.
    result: Pattern  # Over the results.
    updates: tuple[Update, ...] = ()
    carries: tuple[Carry, ...] = ()
    # For a run that fails: one entry, one attribute or the items of such an argument, as the run last stored them.
    partial_updates: tuple[Update, ...] = ()
    aliases: tuple[Alias, ...] = ()
    identical: tuple[tuple[int, int, bool], ...] = ()  # Pairs of inputs, and whether they must be one tensor or two.
    requires_grad: tuple[RequiresGrad, ...] = ()
    # The results that are made under a `torch.inference_mode` of the program's own, each with its flag.
    inference: tuple[tuple[int, bool], ...] = ()
