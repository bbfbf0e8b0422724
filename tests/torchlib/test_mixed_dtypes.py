"""Operators that take operands of several dtypes without promoting them as arithmetic does."""

import pytest
import torch
import torch.nn.functional as F
from torchlib.compare import Options, Status, compare

X = torch.arange(20.0).reshape(5, 4).sin().requires_grad_()
Y = torch.arange(20.0).reshape(5, 4).cos().abs()
with_logits = F.binary_cross_entropy_with_logits

CALLS = {
    "int pos_weight": lambda x, y: with_logits(x, y, pos_weight=torch.tensor([3])),
    "mask as weight": lambda x, y: with_logits(x, y, weight=y > 0.5),
    "wider target": lambda x, y: with_logits(x, y.double()),
    "narrower target": lambda x, y: with_logits(x.double(), y),
    "int target": lambda x, y: with_logits(x, y.long()),
    "int weight": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, weight=(y > 0.5).long()),
    "wider probabilities": lambda x, y: F.cross_entropy(x, y.double().softmax(1)),
    "wider class weights": lambda x, y: F.cross_entropy(x, y.softmax(1), weight=y[0].double()),
    "wider class weights with labels": lambda x, y: F.cross_entropy(x, y.argmax(1), weight=y[0].double()),
    "int signs": lambda x, y: F.soft_margin_loss(x, (y > 0.5).long() * 2 - 1),
    "huber": lambda x, y: F.huber_loss(x.detach(), y.double()),
    "rms_norm": lambda x, y: F.rms_norm(x, (4,), y[0].bfloat16()),
    "addr": lambda x, y: torch.addr(y[0, 0].double(), x[0].detach(), y[1]),
    "linear": lambda x, y: F.linear(x, y.double()),
}
OPAQUE = {
    "solve_triangular": lambda x, y: torch.linalg.solve_triangular(x[:4].detach(), y.T.double(), upper=True),
}


@pytest.mark.parametrize("name", CALLS | OPAQUE)
def test_a_call_gives_eagers_dtype_or_error(name):
    outcome = compare((CALLS | OPAQUE)[name], (X, Y), {}, Options(grad=True))
    assert outcome.status is (Status.opaque if name in OPAQUE else Status.graph), outcome
