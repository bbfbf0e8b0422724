"""`torch.linalg` on real matrices, and its older spellings, over the operations of `ir.ops.linalg`."""

from anabranch.torchlib.families.linalg import factors, functions, solvers, spectra  # noqa: F401
