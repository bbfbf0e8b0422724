"""What unwinds the interpreter. None of these is an error of the user's program: those are values, see `Status`."""

from __future__ import annotations

from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import current
from anabranch.ir.explaining import EAGER_REMEDY, FromOutside, explain


class Refusal(BaseException):
    """The graph cannot do this as eager does. Capture may try again in another way before the user hears of it."""

    def __init__(self, cause: str, remedy: str = EAGER_REMEDY) -> None:
        self.cause, self.remedy, self.location = cause, remedy, current().location

    def error(self, can_fall_back: bool = True) -> CaptureError:
        return CaptureError(explain(self.cause, self.remedy, self.location, can_fall_back))


class ForeignCall(Refusal):
    """Of a function that is not Python. No other way of capturing the program would get past it."""


class Failure(Refusal):
    """An exception of the interpreter's own. Capture may get round it as round any refusal, but it is never dropped."""

    def __init__(self, error: Exception) -> None:
        cause = f"capture failed here with {type(error).__name__}: {error}"
        super().__init__(cause, FromOutside(f"this is a bug in Anabranch; until it is fixed, {EAGER_REMEDY}"))
        self.__cause__ = self.exception = error


class Exhausted(BaseException):
    """Capture has done all the work that it may, so it tries no other way."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.message = explain(cause, remedy, current().location)


class TooMuchWork(CaptureError):
    """What the user hears of that."""


class Exit(BaseException):
    """No path that is being interpreted goes on from here. `outcome` says how each one left."""

    def __init__(self, outcome: Any) -> None:
        self.outcome = outcome


class Split(BaseException):
    """The current operation needs to know a bool, or which alternative a choice has: run it again for each answer."""

    def __init__(self, question: Any) -> None:
        self.question = question


class Restart(BaseException):
    """The plan has changed in a way that affects what is already captured."""


class Rewind(BaseException):
    """Go back to the loop or call that `target` stands for, which must be captured in another way."""

    def __init__(self, target: object) -> None:
        self.target = target
