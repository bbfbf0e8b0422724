"""Complex tensors and Fourier transforms."""

from anabranch.torchlib.families.complex import arithmetic, fourier  # noqa: F401
