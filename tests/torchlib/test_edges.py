"""What PyTorch's databases leave out: special values, ties, empty axes, spellings, and calls that eager rejects."""

# ruff: noqa: E501, F401  (each case is a line of source, which uses these imports)
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchlib.compare import Options, Status, compare

import anabranch as ab

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 3.0, -3.0, 6.0, 90.0, -90.0, 1e-30, INF, -INF, NAN])
BOUNDARIES = torch.tensor([0.0, 1.0, -1.0, 0.5, -0.5, 3.0, -3.0, 6.0, 20.0, 200.0, -200.0])
TIES = torch.tensor([[0.0, 0.0, 0.0, 0.0], [1.0, -1.0, 1.0, 0.0], [2.0, 2.0, -3.0, 2.0]])
X = torch.arange(24.0).reshape(2, 3, 4).sin()
INDEX, MASK = torch.tensor([2, 0, 2]), X > 0


def agrees(function, *args, status=Status.graph, **options):
    outcome = compare(function, args, {}, Options(**options))
    assert outcome.status is status, outcome


def cases(text):
    return pytest.mark.parametrize("source", [line.strip() for line in text.strip().splitlines()])


def program(parameters, source, tmp_path):
    """A function whose last statement gives its result, in a file so that capture finds its source."""
    *statements, result = source.split("; ")
    path = tmp_path / "program.py"
    path.write_text("\n    ".join([f"def run({parameters}):", *statements, f"return {result}\n"]))
    scope = dict(globals())
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope["run"]


UNARY = """abs sign sgn signbit frac round angle reciprocal rsqrt log10 exp2 sinc erfinv digamma i0 logit nan_to_num relu
    special.entr special.erfcx special.log_ndtr special.ndtri special.ndtr special.i0e special.i1 special.i1e
    special.spherical_bessel_j0"""
BINARY = """add mul div pow floor_divide remainder fmod maximum minimum fmax fmin atan2 copysign hypot xlogy logaddexp
    logaddexp2 heaviside isclose special.xlog1py clamp_min clamp_max"""
ACTIVATIONS = """relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish softplus logsigmoid hardsigmoid hardswish
    hardshrink softshrink softsign tanhshrink"""


def find(name):
    return getattr(torch.special, name[8:]) if "." in name else getattr(torch, name)


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_on_special_values(name):
    agrees(find(name), SPECIAL)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_on_special_values(name):
    agrees(find(name), *torch.broadcast_tensors(SPECIAL[:, None], SPECIAL))


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activation_values_and_gradients_at_boundaries(name):
    agrees(getattr(F, name), torch.cat([SPECIAL[:-3], SPECIAL[-1:]]))
    agrees(getattr(F, name), BOUNDARIES.clone().requires_grad_(), grad=True)


@cases("""
    x.norm(dim=1), x.norm(1, dim=1), x.norm(3, dim=1), x.norm(INF, dim=1), x.norm(0.5, dim=1), F.normalize(x + 1)
    x.std(1), x.var(1), x.prod(1), x.cumprod(1)
    x.max(), x.min(1).values, x.amax(1), x.median(), x.median(1).values, x.cummax(1).values, x.sort().values
    x.clamp(0, 1), x.clamp(min=x[1]), x.clamp(x[0], x[2]), torch.maximum(x, x[1]), torch.fmin(x, x[1]), x.abs()
    x.clamp(1, 1), x.clamp(2, 1), x.clamp(max=x[1]), x.clamp(x[1], x[1])
    F.hinge_embedding_loss(x, -x.sign()), F.margin_ranking_loss(x, x.flip(0), x.sign()), x.clamp(x[2], x[0])
    x.sign(), x.floor(), x**2, x**0, x**1, x.abs() ** 1.5, x.lerp(x[1], 0.5)
    torch.cdist(x, x), torch.pdist(x[[0, 0, 1]]), F.cosine_similarity(x + 1, x[1]), torch.dist(x, x)
    torch.logaddexp(x, x[1]), x.logsumexp(1), x.logcumsumexp(1), torch.xlogy(x, x.abs() + 1), x.sinc()
    F.max_pool1d(x, 2), F.max_pool2d(x[None], 2, 1, return_indices=True), F.adaptive_max_pool2d(x[None], 2)
    F.binary_cross_entropy(x.clamp(0, 1), torch.ones_like(x), reduction="none"), F.l1_loss(x, x.flip(0))
    F.binary_cross_entropy_with_logits(x * 100, x.sigmoid()), F.smooth_l1_loss(x, x.flip(0), beta=0)
    F.embedding(INDEX, x, padding_idx=2), x.masked_fill(x > 0, x[1, 0]), torch.where(x > 0, x, -INF).softmax(0)[:, 0]
    x.scatter_reduce(0, INDEX.expand(4, 3).T, x, "amax"), x.index_reduce(0, INDEX, x, "prod"), x.index_fill(0, INDEX, x[1, 1])
    F.scaled_dot_product_attention(x, x, x, (x @ x.T) > 0)
""")
def test_gradients_at_ties(source, tmp_path):
    agrees(program("x", source, tmp_path), TIES.clone().requires_grad_(), grad=True)


@cases("""
    x.clamp(0, 1), x.clamp(min=x[2]), x.clamp(x[2], x[2] + 1), x[2].clamp(max=x[0]), x.angle(), x.logit(0.2)
    F.hardtanh(x), F.relu6(x), F.hardsigmoid(x), F.hardshrink(x), F.softshrink(x)
    F.hinge_embedding_loss(x, -x[2].sign()), F.margin_ranking_loss(x[0], x[2], x[2].sign())
    x.amax(1), x.amin(1)
    x.median(), x.max()
    torch.linalg.slogdet(x[2, :4].view(2, 2))
    x.div(x.flip(0), rounding_mode="trunc"), x[2].acosh()
    F.prelu(x[1], x[2, :1]), F.prelu(x[2], x[0, 1:2].detach())
    F.multi_margin_loss(x[:1], INDEX[:1]), F.multilabel_margin_loss(x[0], torch.arange(64) % 2 * -1)
    F.binary_cross_entropy(x[2].detach().clamp(0, 1), x[2].sigmoid(), reduction="none")
""")
def test_gradients_at_nan_and_infinity(source, tmp_path):
    """Rows of whole vectors: on the elements that are left over, some of eager's kernels decide otherwise."""
    rows = torch.tensor([[0.5, NAN, -2.0, 0.0], [INF, 0.25, -1.5, 0.0], [0.75, -2.5, 2.0, 0.0]])
    agrees(program("x", source, tmp_path), rows.repeat(1, 16).requires_grad_(), grad=True)


@cases("""
    x[1:], x[:-1], x[1:-1], x[2:], x[::2], x[-2:], x[:, 1::3], x[5:2], x[-9:9], x[..., None, :1], x[True], x[False]
    x.sum(0), x.mean(1), x.prod(), x.all(), x.any(0), x.logsumexp(1), x.softmax(1), x.cumsum(1), x.norm(), x.var(0)
    x.max()
    x.max(0), x.argmin(1)
    x.argmax()
    x.median(), x.nanmedian()
    x.reshape(-1), x.view(x.shape[0], -1), x.flatten(), x.unflatten(1, (-1, 1))
    x.squeeze(), x.squeeze(0), x.unbind(), x.split(2), x.chunk(2), x.chunk(3, 1), x.tensor_split(2), x.tolist()
    x.sort(), x.unique(), x.unique(return_inverse=True, return_counts=True), x.nonzero(), x[x > 0], x.cummax(0)
    x.roll(1), x.roll(-2, 0), x.flip(0), x.repeat(2, 1), x.repeat_interleave(2, 0), x.tril(), x.diagonal(1), x.diff()
    x @ x.T, torch.einsum("ij,kj->ik", x, x), torch.cdist(x, x), F.linear(x, x), F.pad(x, (1, 2)), torch.cat([x, x])
    x[0], x[-1]
    x.topk(1), x.kthvalue(1)
    x.item()
    torch.cdist(x, x, INF), F.adaptive_avg_pool1d(x, 1)
    bool(x)
    F.layer_norm(x, x.shape[1:]), F.normalize(x), torch.isin(x, x[:1]), torch.searchsorted(x.sort().values, x)
    F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[0] > 1)
    torch.tensor(x.tolist()), torch.tensor(x.long().flatten().tolist()), torch.as_tensor([x.shape[0], 1.5])
    torch.arange(x.shape[0]), torch.eye(x.shape[1]), torch.linspace(0, 1, x.shape[0]), torch.hann_window(len(x))
    torch.arange(len(x), -1, -2.0, dtype=torch.int64), torch.arange(0.0, len(x), dtype=torch.int32)
    torch.stack(x.unbind())
    torch.cat(x.split(2)), torch.vstack(x.chunk(2))
""")
def test_every_size(source, tmp_path):
    run = program("x", source, tmp_path)
    for shape in [(3, 4), (1, 1), (0, 2), (2, 0)]:
        agrees(run, X.flatten()[: math.prod(shape)].reshape(shape))


@cases("""
    x[i.clamp(max=1)], x[:, i], x[:, i, i], x[i % 2, :, i], x[0, i], x[0, :, i], x[..., i, None], x[:, i[:, None], i]
    x[m], x[m[..., 0]], x[:, m[0]], x[..., m[0, 0]], x[m[:, 0, 0], :, 1], x[[0, 1], [1, 2]], x[:, [-1, 0]], x[[]]
    x[i[1]], x[i[1] : i[0]], x[:, range(2)], x[:, np.array([1, 0])], x[np.int64(1)], x[:, [i[0], 1]], x[:, i.tolist()]
    x[m] = 0; x
    x[m] = x[m] * 2; x[:, i[:2]] = x[:, :2] + 1; x[0, :, i[:2]] = x[1, :, :2].clone(); x
    x[i[:2] // 2, :, i[:2]] = x[0, :, 0].clone(); x[..., m[0, 0]] = x[0, 0, 0].clone(); x[1:, ::2] = 7; x
    x[0] = x[1][None, None]; x[1, 0] = i[0]; x[:, 1] += 1; x[m] *= 2; x[True] = 3; x
    x.index_put_((i % 2, i), x[0, 0].clone(), accumulate=True); x
    x.diagonal(0, 1, 2).zero_(); x.unfold(2, 2, 2)[0].add_(1); x.T[0].neg_(); x.view(-1)[::5].fill_(4); x
    y = x[:, i]; y += 1; z = x.repeat(1, 1, 1); z.zero_(); w = torch.cat([x]); w.mul_(2); x.sum(()), y.view(-1)
    y = F.avg_pool1d(x, 2); y.view(-1).relu_(); z = F.conv_transpose1d(x, x[:, :, :2].transpose(0, 1), x[0, 0, :2]); z.reshape(-1).neg_(); y, z
    y = F.interpolate(x, 7, mode="linear"); y.flatten().zero_(); z = torch.einsum("bjk,bik->bij", x, x[:, :2]); y, z.view(-1)
    i.to(torch.int8) < 1000, i.to(torch.uint8) == 258, i.to(torch.uint8) > -1, i + 2**40, i.int() * 2**33
    y = torch.zeros_like(x[0].t()); y.reshape(-1).add_(1); z = torch.rand_like(x[0].t()); z.reshape(-1).zero_(); y, z
    y = x.float(); y += 1; z = x.contiguous(); z *= 2; F.dropout(x, training=False).sub_(1); x.expand_as(x)
    x.sum(axis=0, keepdims=True), torch.cat([x, x], axis=1), torch.mean(input=x, dim=(0, 2)), x.max(dim=1).indices
    x.view(4, 6), x.view((4, 6)), x.view(size=(i[0], -1)), torch.zeros(i[0], 3), torch.ones(size=x.shape), x.new(2, 0)
    torch.add(x, 1, out=x); tuple(torch.max(x, 0, out=(x[0].clone(), i.new_zeros(3, 4))))
    i + 1.5, i / 2, i * x[0, 0, 0].double(), x + i[0].double(), m + 1, m * m, m + m, i.int() + i[0], 2**i, 1 - i, 3 / x
    i.to(torch.uint8) - 3, x.half() * 1e-3, x.bfloat16() + x.half(), i // -2, -i % 3, i << 2, m.sum(), i.int().cumsum(0)
    x == None, x != "a", torch.where(m, 1, 0.5), torch.where(m, i[0], x), x * np.float32(2), x.type(torch.LongTensor)
    torch.cat([torch.tensor([]), x], -2), torch.cat([x[0, 0, :0], i]), torch.stack([i, i.float()], -1)
    torch.tensor([[x[0, 0, 0], 1], [i[0], 2]]), torch.tensor([i[0], 3]), x.new_tensor([1, 2]), torch.LongTensor([1, 2])
    torch.ops.aten.add.Tensor(x, x, alpha=2), torch.ops.aten.view(x, [-1]), torch.ops.aten.sum.dim_IntList(x, [1])
    F.relu(x, inplace=True), F.leaky_relu(x - 1, 0.1, True), x.clamp_(max=0.5), x.lt_(0.2)
    x.to(memory_format=torch.contiguous_format), x[None].contiguous(memory_format=torch.channels_last), x.to(i, copy=True)
""")
def test_spellings_indexing_and_writes(source, tmp_path):
    agrees(program("x, i, m", source, tmp_path), X, INDEX, MASK)


@cases("""
    x[2]
    x[i]
    x[0, 0, 0, 0]
    x[m[0]]
    x[x]
    x[::-1]
    x[1.0]
    x[m] = x[0, 0]; x
    x[0] = "a"; x
    x[0, i] = i[:, None]; x
    x.sum(3)
    x.sum((0, 0))
    x.view(5, -1)
    x.view(-1, -1)
    x + x[..., :3]
    x @ x
    x[0].T @ i[:, None]
    i.add_(0.5)
    x[0].add_(x)
    i.mean()
    i // 0
    i**-1
    m - m
    x & x
    x + None
    x.half().masked_fill(m, -1e9)
    x.masked_fill(m.long(), 0)
    torch.full((2,), 300, dtype=torch.uint8)
    torch.cat([])
    torch.stack([])
    torch.cat([x, x[0]])
    torch.stack([x, x[:1]])
    torch.zeros(-1)
    torch.zeros(2.5)
    torch.arange(3, 0)
    torch.tensor([[1, i[0]], [2]])
    x.gather(0, i[None, None])
    x.index_select(0, i)
    x.index_select(1, i + 1)
    x[0, 0].index_add(0, i + 5, x[0, :, 0])
    x[0].index_add(0, i + 5, x[0])
    x[0].index_add(0, i + 5, x[0], alpha=2)
    F.cross_entropy(x[0], x[0, :2])
    x.scatter(0, i[None, None], 1.0)
    x.topk(9)
    x.expand(3, 3, 4)
    x.narrow(1, 2, 2)
    x.split([1, 2])
    int(x)
    float(x)
    F.embedding(i + 1, x[0])
    F.embedding(i - 1, x[0])
    F.one_hot(i, 2)
    F.cross_entropy(x[0], i + 2)
    F.cross_entropy(x[0], i[:2])
    F.conv1d(x, x[:, :2])
    F.batch_norm(x[:1, :, 0], None, None, training=True)
    F.dropout(x, 1.5)
    torch.multinomial(x[0], 1)
    x.softmax(0, 1, 2)
    x.clamp()
    x.sum(nothing=1)
""")
def test_what_eager_rejects(source, tmp_path):
    run = program("x, i, m", source, tmp_path)
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)):
        run(X.clone(), INDEX.clone(), MASK)
    agrees(run, X, INDEX, MASK)


@cases("""
    x[:n], x[n:], x[k:n], x[:, k], x[:, ::n], x.roll(k, 1), x.narrow(2, k, 1), x.view(n, k), x.expand(n, k, 4), x.size(k)
    x * s, x**s, x**n, (x * 9).long() * s, (x * 9).long() // n, x.clamp(k, s), x.norm(n), x.norm(s), x.add(x, alpha=s)
    x.topk(n), x.tril(k), x.diagonal(k), x.split(n, 1), x.chunk(n, 2), F.pad(x, (n, k), value=s), x.repeat(n, 1, 1)
    torch.full((n,), s), torch.full((n,), k), torch.arange(k, n, s), torch.arange(n, k, k), torch.tensor([n, k, s])
    F.dropout(x, s), F.layer_norm(x, (4,), eps=s), F.leaky_relu(x, s), F.interpolate(x, scale_factor=s, mode="linear")
    x.sum(k), x.transpose(k, 0), F.max_pool1d(x, n), x.rot90(k), x.unfold(2, n, n), torch.linalg.matrix_power(x[..., 1:], n)
""")
def test_run_time_numbers(source, tmp_path):
    agrees(program("x, n, k, s", source, tmp_path), X, 2, -1, 0.5, numbers=True)


@cases("""
    torch.rand(3), torch.randn(2, 20), torch.rand_like(x), torch.randn_like(x), torch.randint(5, (4,)), torch.randperm(9)
    x.normal_(1, 2), x[0].uniform_(-1, 1), x.clone().exponential_(), x.clone().bernoulli_(), x.long().random_(3, 9)
    F.dropout(x, 0.3), F.dropout(x, 1.0), F.dropout(x, 0.0), F.dropout1d(x), F.alpha_dropout(x, 0.2, True), torch.rand(1)
    x[0].abs().multinomial(1), x[0].abs().multinomial(3), x[0].abs().multinomial(7, True), x.sigmoid().bernoulli()
    torch.normal(x, 2.0), torch.normal(x, x.abs()), torch.normal(1.0, x.abs()), torch.normal(0.0, 1.0, (3,))
    F.gumbel_softmax(x), F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True)
    F.dropout(x.transpose(0, 2)), torch.rand_like(x.transpose(0, 2)), F.dropout(x.permute(1, 2, 0).exp() + 1)
""")
def test_seeded_draws_are_eagers(source, tmp_path):
    agrees(program("x", source, tmp_path), X)


@pytest.mark.parametrize("first", [INF, 1e-30, 1e30, 0.0])
def test_the_gradient_of_a_product_that_leaves_the_range(first):
    x = torch.tensor([[first, first, 3.0], [2.0, 4.0, 0.5]], requires_grad=True)
    for product in (lambda x: x.prod(), lambda x: x.prod(1)):
        got, want = (torch.autograd.grad(f(x).sum(), x) for f in (ab.jit(product), product))
        torch.testing.assert_close(got, want, atol=0, rtol=1e-6, equal_nan=True)


def test_divisors_and_multiples_of_the_lowest_integer():
    numbers = torch.tensor([-128, -6, 0, 1, 6, 96, 127], dtype=torch.int8)
    agrees(lambda x, y: (x.gcd(y), x.lcm(y)), *torch.broadcast_tensors(numbers[:, None], numbers))


def test_erfinv_keeps_the_sign_of_zero():
    assert ab.jit(lambda x: x.erfinv())(torch.tensor([-0.0, 0.0]).double()).signbit().tolist() == [True, False]


def test_three_derivatives_of_erfinv():
    def derivatives(function):
        y = torch.tensor([-0.9999, -0.6, 0.0, 1e-3, 0.3, 0.97], requires_grad=True)
        found = [function(y)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sum(), y, create_graph=True)
        ends = torch.tensor([-1.0, 1.0, 2.0, NAN], requires_grad=True)
        return found, torch.autograd.grad(function(ends).sum(), ends)

    got, want = derivatives(ab.jit(lambda y: y.erfinv())), derivatives(torch.erfinv)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6, equal_nan=True)
