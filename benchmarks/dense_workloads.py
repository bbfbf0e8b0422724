"""Programs with no control flow, whose time is all in large kernels. Run with `compare.py --workloads`."""

import torch
from torch import nn
from transformers import AutoModelForImageClassification


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", dtype=torch.float32)

    def forward(self, images):
        return self.model(pixel_values=images).logits

    def example(self):
        return (torch.randn(1, 3, 224, 224),)


class MatrixProduct(nn.Module):
    def forward(self, a, b):
        return a @ b

    def example(self):
        return torch.randn(1024, 1024), torch.randn(1024, 1024)
