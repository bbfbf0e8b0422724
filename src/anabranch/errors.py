"""The errors that Anabranch itself raises. A compiled program raises what the eager program raises."""

from collections.abc import Callable


class Error(Exception):
    """The base of every Anabranch error."""


class CaptureError(Error):
    """The program does something that a graph cannot do exactly as eager PyTorch does."""


class InputError(Error):
    """An argument does not fit the program: a wrong structure, rank, dtype or pinned value."""


class ExportError(Error):
    """The target format cannot hold this program."""


class LoadError(Error):
    """A file is not a whole, unaltered program of a format version that this release reads."""


class BackendError(Error):
    """The chosen back end cannot run this program here: it lacks an operation, a dtype, a device or a compiler."""


class BuildError(BackendError):
    """A back end failed on a program that it supports: a bug of Anabranch, a broken C compiler or a full disk."""


class InternalWarning(RuntimeWarning):
    """Anabranch, or a tool that it runs, failed where it should not have. The call went on in another way."""


def raised_by(call: Callable[[], object]) -> type[Exception] | None:
    """The class of the exception that ends the call, if one does."""
    try:
        call()
    except Exception as error:
        return type(error)
    return None
