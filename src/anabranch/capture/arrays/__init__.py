"""NumPy arrays and scalars that are known only at run time.

Each is an `Array`: a tensor, with the class that the program sees. `held` makes and takes them apart, `lowered` has the
NumPy that is done by PyTorch's operators, `foreign` calls NumPy itself for the rest, and `dispatch` chooses.
"""
