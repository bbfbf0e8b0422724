"""The parts of PyTorch that are not tensor operations: modules, modes, autograd and tensor identity."""
