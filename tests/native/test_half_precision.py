"""float16, bfloat16 and narrow weights in native code, against eager. Each compiled function holds many checks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anabranch as ab
from anabranch.backends import native
from anabranch.ir import ops
from anabranch.passes import for_backend
from anabranch.passes.grouped_attention import group_attention
from anabranch.passes.narrow_types import widen_narrow_types

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_step_rounds_as_in_eager(dtype):
    def steps(x, y, index, target):
        total, kept = x[0, 0], []
        while total < 300 and len(kept) < 400:  # In bfloat16 it stalls below that.
            total = total + 1
            kept.append(total)
        target[::2] += x[0, :3]
        fused = (x * y + x) / y - x * 0.1
        moved = torch.cat([x.T, y[index].T], 1).flip(0)
        added = torch.zeros_like(x).index_put((index,), y[index], accumulate=True)
        converted = x.double(), (y * 9).long(), index.to(x.dtype) * 1001, x.float().half(), y.bool(), y.bfloat16()
        picked = torch.where(x < y, x, -y).relu(), x.argmax(1), x.sort(1).values, x.amax(0), total.item()
        return torch.stack(kept), fused, moved, added, converted, picked, torch.full_like(x, 0.1) * torch.tensor(3.3)

    x, y = torch.randn(2, 5, 37).to(dtype)
    x[1, :4] = torch.tensor([torch.nan, torch.inf, 1e-7, 6e4])
    index, ours, theirs = torch.tensor([4, 0, 4, 4, 2]), torch.ones(6, dtype=dtype), torch.ones(6, dtype=dtype)
    assert_identical(ab.jit(steps, backend="native")(x, y, index, ours), steps(x, y, index, theirs))
    assert_identical(ours, theirs)


@pytest.mark.parametrize("dtype", HALVES)
def test_operands_are_rounded_and_sums_widened_where_eager_does_so(dtype):
    layer = nn.Linear(64, 8).to(dtype).requires_grad_(False)

    def operators(x, one, counts, same):
        numbers = x + 0.1, 0.1 - x, 0.1 * x, x / 0.3, x % 0.3, x // 0.3, x**3, x**-2, 1.7**x, x.add(x, alpha=0.3)
        tensors = x + one, one * x, x * one, x * counts, F.normalize(x), torch.addmm(layer.bias, x, layer.weight.T)
        ones = x.new_ones(len(same), 2)
        sums = x[0].scatter_add(0, same, ones[:, 0]), x[:, :2].index_add(0, same, ones)
        stalled = x[0].index_add(0, same, ones[:, 0]), x[0].scatter_reduce(0, same, ones[:, 0], "mean")
        return numbers, tensors, sums, stalled

    given = torch.randn(9, 64).to(dtype), torch.tensor(0.1), torch.randint(3000, (64,)), torch.zeros(3000).long()
    assert_identical(ab.jit(operators, backend="torch")(*given), operators(*given))
    x = given[0][0].requires_grad_()
    gathered = ab.jit(lambda x, same: x.gather(0, same).sum(), backend="torch")(x, given[3])
    assert torch.autograd.grad(gathered, x)[0][0] == torch.tensor(3000).to(dtype)


def test_library_kernels_round_once():
    conv = nn.Conv2d(2, 4, 3).bfloat16()

    def layers(x):
        x = F.max_pool2d(conv(x), 2)
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x, y, x.sum((2, 3)), x.cumsum(3), F.layer_norm(x, [20]), F.gelu(x).softmax(2), x @ x.mT

    x = torch.randn(2, 2, 42, 42).bfloat16()
    with torch.no_grad():
        torch.testing.assert_close(ab.jit(layers, backend="native")(x), layers(x), rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_reads_a_cache_as_it_lies(dtype):
    def attend(q, k, v, mask):
        grouped = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return grouped, F.scaled_dot_product_attention(q, k.repeat_interleave(3, 1), v[:, :1], is_causal=True)

    compiled = ab.jit(attend, backend="native")
    for queries, keys in ((4, 37), (1, 37), (1, 3), (100, 130)):
        q, (k, v) = torch.randn(2, 6, queries, 32).to(dtype), torch.randn(2, 2, 2, keys, 32).to(dtype)
        mask = torch.randn(2, 6, queries, keys).to(dtype)
        found, expected, unit = compiled(q, k, v, mask), attend(q, k, v, mask), max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(found, expected, rtol=unit, atol=unit)
        if dtype is torch.bfloat16 and keys < 16:  # Its weights are rounded as eager's are.
            assert (found[0] != expected[0]).float().mean() < 0.05
    module = group_attention(for_backend(ab.capture(attend, q, k, v, mask).module))
    cached = [node.operands[1] for node in module.walk() if node.op is ops.grouped_attention]
    assert cached == [module.main.params[1]] * 2
    assert native.generate(module).source.count("ab_grouped_attention(") == 2


def test_autocast_and_gradients():
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 24))

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(model(x), x)

    x = torch.randn(5, 24)
    found, expected = (
        torch.autograd.grad(f(x), list(model.parameters())) for f in (ab.jit(loss, backend="native"), loss)
    )
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=5e-4)


def test_draws_are_eagers():
    def draws(chances):
        made = []
        for dtype in HALVES:
            made += [torch.rand(3000, dtype=dtype), torch.randn(5, dtype=dtype), torch.randn(37, dtype=dtype)]
            made += [torch.randint(-3, 200, (9,), dtype=dtype), torch.randperm(9, dtype=dtype)]
            made += [torch.bernoulli(chances.to(dtype)), F.dropout(chances.to(dtype), 0.3)]
            made += [torch.multinomial(chances.to(dtype), 1), torch.empty(7, dtype=dtype).exponential_(2)]
        return made

    results, chances = [], torch.rand(50)
    for function in (ab.jit(draws, backend="native"), draws):
        torch.manual_seed(1)
        results.append((function(chances), torch.rand(1)))
    assert_identical(*results)


class Quantised(nn.Module):
    """The ways in which programs spell a product with a narrow weight, in a loop that their conversion can leave."""

    def __init__(self):
        super().__init__()
        self.register_buffer("q", torch.randint(-128, 128, (48, 64), dtype=torch.int8))
        self.register_buffer("rows", torch.rand(48, 1) / 100)
        self.register_buffer("groups", torch.rand(48, 2) / 100)
        self.register_buffer("brain", torch.randn(48, 64).bfloat16())

    def products(self, x):
        q, rows, groups, short = self.q, self.rows, self.groups, x.bfloat16()
        return [
            F.linear(x, q.float() * rows, rows[:, 0]),
            F.linear(x, 0.01 * q),
            F.linear(x, q.to(x.dtype)) * rows[:, 0],
            F.linear(x, q.float() * rows / 127),
            x @ (q.float() * rows).t(),
            x @ (q.t() * rows[:, 0]),
            ((q * rows) @ x.t()).t(),
            F.linear(x, (q.view(48, 2, 32) * groups[..., None]).view(48, 64)),
            F.linear(x, (q.float().view(-1, 32) * groups.view(-1, 1)).view(48, 64)),
            F.linear(x, q * groups.repeat_interleave(32, 1)),
            F.linear(x, torch.stack([q, q])[1].float() * rows),
            F.linear(x, (q * rows)[16:]).repeat(1, 2)[:, :48],
            F.linear(x, self.brain.float()),
            F.linear(x, (q * rows).bfloat16().float()),
            F.linear(short, q.to(short.dtype) * rows.bfloat16()).float(),
            F.linear(short, self.brain).float(),
        ]

    def forward(self, x, steps: int):
        found = torch.zeros(16, len(x), 48)
        for step in range(steps):
            found = found + torch.stack(self.products(x + step))
        return found


def test_narrow_weights_are_never_written_out_wide():
    model, x = Quantised(), torch.randn(3, 64)
    program = ab.capture(model, x, 2)
    module = widen_narrow_types(for_backend(program.module))
    made = [value for node in module.walk() if not node.op.view for value in node.results if value.is_tensor]
    assert {value.node.op for value in made if value.dtype.is_float and value.type.shape[-2:] == (48, 64)} <= {
        ops.constant
    }
    assert sum(node.op is ops.narrow_matmul for node in module.walk()) == 16

    compiled = ab.jit(model, backend="native")
    for rows in (x, x[:1], torch.randn(30, 64)):
        found, expected = compiled(rows, 2), model(rows, 2)
        torch.testing.assert_close(found[:14], expected[:14], rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(found[14:], expected[14:], rtol=2**-7, atol=0.13)


def test_on_numpy_float32_stands_for_bfloat16(tmp_path):
    def scale(x, half):
        return x * 3, x, half * 3, x.sum()

    x, half = torch.randn(5), torch.randn(5).half()
    ab.capture(scale, x.bfloat16(), half).save(tmp_path / "scale.abp")
    program = ab.load(tmp_path / "scale.abp", backend="native")
    for _ in range(2):
        for found, expected in zip(program(x.numpy(), half.numpy()), scale(x.bfloat16(), half), strict=True):
            expected = expected.float() if expected.dtype is torch.bfloat16 else expected
            np.testing.assert_array_equal(found, expected.numpy(), strict=True)
    with pytest.raises(ab.InputError, match="uint16, not bfloat16 or float32"):
        program(np.ones(5, np.uint16), half.numpy())
    with pytest.raises(ab.InputError, match="writes bfloat16 to x"):
        ab.capture(lambda x: x.add_(1), x.bfloat16())(x.numpy())


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_layers_under_autocast(norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, norm_first=norm_first).eval()
    encoder, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    @torch.no_grad()
    @torch.autocast("cpu")
    def layers(x):
        return layer(layer(x)), layer.self_attn(x, x, x), encoder.eval()(x, src_key_padding_mask=padding)

    torch.testing.assert_close(ab.jit(layers)(x), layers(x), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_roots_of_float16_are_powers(backend):
    x, roots = torch.tensor([-torch.inf, -0.0, 0.0, -1.0, 4.0]).half(), lambda x: (x**0.5, x**-0.5)
    torch.testing.assert_close(ab.jit(roots, backend=backend)(x), roots(x), equal_nan=True)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_a_row_that_is_selected_often_keeps_growing(backend, dtype):
    def f(rows):
        often = rows.index_select(0, torch.zeros(4096, dtype=torch.int64))
        return often.sum() + rows.repeat_interleave(torch.tensor([0, 4096]), 0).sum()

    rows = torch.zeros(2, 2, dtype=dtype, requires_grad=True)
    found, wanted = (torch.autograd.grad(run(rows), rows) for run in (ab.jit(f, backend=backend), f))
    torch.testing.assert_close(found, wanted)


def test_a_decoding_step_reads_a_large_weight():
    weight = torch.randint(-3, 4, (1003, 290)).bfloat16()  # Small ints, so that every sum is exact.
    compiled = ab.jit(lambda x: F.linear(x, weight), backend="native")
    for rows in (1, 2, 3, 4):
        x = torch.randint(-3, 4, (rows, 290)).bfloat16()
        assert_identical(compiled(x), F.linear(x.float(), weight.float()).bfloat16())


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_one_number_past_the_range_becomes_an_infinity(backend):
    def mask(x):
        masked = torch.where(x > 0, x, -1e9)
        masked[0] = 1e9
        return masked, torch.full((1,), -1e9, dtype=x.dtype)

    x = torch.tensor([1.0, -1, 2]).half()
    assert_identical(ab.jit(mask, backend=backend)(x), mask(x))
    with pytest.raises(RuntimeError, match="overflow"):
        ab.jit(lambda x: x.fill_(-1e9), backend=backend)(x)
