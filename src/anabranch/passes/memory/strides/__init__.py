"""Where eager PyTorch puts each element: the order of axes, and offsets and strides at run time."""
