"""Export to ONNX.

`interface` gives the module ONNX's flat inputs and outputs, `appends` prepares lists to be scan outputs, `legalise`
rewrites it into the operations that ONNX has with PyTorch's meaning, and `emit` translates those one by one.
Only `graph`, `operators` and `emit` need the `onnx-ir` package.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from anabranch import passes
from anabranch.backends.onnx.appends import hoist_appends
from anabranch.backends.onnx.blockers import Blocker, blockers, losses
from anabranch.backends.onnx.interface import flatten_interface
from anabranch.backends.onnx.legalise import legalise
from anabranch.errors import ExportError
from anabranch.ir import Location, Module
from anabranch.ir.interface.signature import Signature
from anabranch.ir.limits import raised_limits
from anabranch.ir.printer import list_reasons, source_line
from anabranch.passes.complex_numbers import split_complex

__all__ = ["Blocker", "blockers", "export"]


@raised_limits()
def export(
    path: str | os.PathLike[str],
    module: Module,
    signature: Signature,
    written: Sequence[int] = (),
    *,
    axis_names: Mapping[tuple[int, int], str] | None = None,
    omitted: Collection[str] = (),
    source: Callable[[Location], str] = source_line,
    external_data: bool | None = None,
) -> None:
    """Write a pure module with no gradient marks. Its last results are the final values of the `written` inputs.

    The numbers in the defaults of the `omitted` parameters are built in.
    """
    if not find_spec("onnx_ir"):
        raise ExportError("export to ONNX needs the onnx-ir package\nhint: pip install 'anabranch[onnx]'")
    if found := blockers(module, signature):
        raise ExportError(f"ONNX cannot hold this program:{list_reasons(found, source)}")
    for loss in losses(module, signature):
        warnings.warn(loss, stacklevel=4)

    from anabranch.backends.onnx.emit import emit_model
    from anabranch.backends.onnx.graph import save

    module, interface = flatten_interface(split_complex(module), signature, written, axis_names or {}, omitted)
    module = legalise(hoist_appends(passes.optimise(module)))
    save(emit_model(module, interface), Path(path), external_data)
