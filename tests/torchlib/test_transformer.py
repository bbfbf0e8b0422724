"""PyTorch's own transformer layers at inference, where they call fused kernels."""

import pytest
import torch
from torch import nn

import anabranch as ab

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LEFT_ALIGNED = torch.arange(4) >= torch.tensor([[4], [2], [0]])
SCATTERED = torch.tensor([[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]], dtype=torch.bool)
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), **options).eval()


def same(model, *calls, backend="torch"):
    for parameter in model.eval().parameters():
        parameter.normal_(0, 0.5)
    compiled = ab.jit(model, backend=backend)
    for args, kwargs in calls:
        want = model(*args, **kwargs)
        torch.testing.assert_close(compiled(*args, **kwargs), want, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert not ab.capture(model, *args, **kwargs).opaque_ops


@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_attention(options):
    x = torch.randn(3, 4, 8)
    masks = [{}, {"key_padding_mask": LEFT_ALIGNED}, {"key_padding_mask": SCATTERED, "attn_mask": CAUSAL}]
    same(nn.MultiheadAttention(8, 2, batch_first=True), *[((x, x, x), each | options) for each in masks])


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_encoder_layer(options):
    x = torch.randn(3, 4, 8)
    masks = [{}, {"src_key_padding_mask": LEFT_ALIGNED}, {"src_mask": torch.randn(6, 4, 4).relu()}]
    same(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options), *[((x,), each) for each in masks])


@pytest.mark.parametrize("mask_check", [True, False])
def test_encoder_drops_what_is_padded(mask_check):
    x = torch.randn(3, 4, 8)
    calls = [(x, LEFT_ALIGNED), (x, SCATTERED), (x.masked_fill(LEFT_ALIGNED.unsqueeze(2), torch.nan), LEFT_ALIGNED)]
    same(encoder(mask_check=mask_check), *[((x,), {"src_key_padding_mask": mask}) for x, mask in calls])


def test_encoder_of_nothing_but_padding():
    for model in (encoder(), ab.jit(encoder(), backend="torch")):
        with pytest.raises(RuntimeError, match="non-zero numel"):
            model(torch.randn(3, 4, 8), src_key_padding_mask=torch.ones_like(SCATTERED))


def test_whole_transformer():
    source, target = torch.randn(3, 4, 8), torch.randn(3, 5, 8)
    masks = {"src_key_padding_mask": LEFT_ALIGNED, "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5)}
    same(nn.Transformer(8, 2, 1, 1, 16, batch_first=True), ((source, target), {}), ((source, target), masks))


def test_encoder_in_native_code():
    same(encoder(), ((torch.randn(3, 4, 8),), {"src_key_padding_mask": LEFT_ALIGNED}), backend="native")


def test_a_hook_that_would_see_a_nested_tensor_is_refused():
    model = encoder()
    model.layers[1].register_forward_hook(lambda *call: None)
    with pytest.raises(ab.CaptureError, match="enable_nested_tensor=False"):
        ab.jit(model, backend="torch")(torch.randn(3, 4, 8), src_key_padding_mask=LEFT_ALIGNED)
