"""A seeded call draws what eager draws, and leaves the generator where eager leaves it."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anabranch as ab
from anabranch.backends.native import twister

BACKENDS = pytest.mark.parametrize("backend", ["torch", "native"])


def outcome(function, *args):
    """The results or the error's class, and the draws that follow. An odd normal draw leaves a sample waiting."""
    torch.manual_seed(3)
    torch.randn(1)
    try:
        result = function(*args)
    except (RuntimeError, ValueError) as error:
        return str(type(error)), torch.randn(3)
    return result, torch.randn(3)


def same_draws(function, backend, *calls):
    compiled = ab.jit(function, backend=backend)
    for args in calls:
        (got, got_next), (want, want_next) = outcome(compiled, *args), outcome(function, *args)
        if isinstance(want, str) or isinstance(got, str):
            assert got == want
        else:
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(got_next, want_next)


def distributions(x):
    n = x.numel()
    torch.rand(n)
    return [
        *(torch.rand_like(x), torch.randn_like(x), torch.randn((), dtype=x.dtype), torch.bernoulli(x)),
        *(x.clone().uniform_(-2, 5), x.clone().normal_(1, 3), x.clone().exponential_(2), x.clone().bernoulli_(0.3)),
        *(torch.normal(x, 2.0), torch.normal(x, x), torch.randperm(n), torch.randint(-4, 9, (n,), dtype=torch.int8)),
        *(torch.randint(2**40, (n,)), torch.randint_like(x, 7), F.gumbel_softmax(x), F.dropout(x, 0.4)),
    ]


@BACKENDS
def test_each_distribution_at_each_size(backend):
    same_draws(distributions, backend, *[(torch.rand(n),) for n in (0, 5, 700)])
    same_draws(distributions, backend, *[(torch.rand(n, dtype=torch.float64),) for n in (15, 16, 17)])


def test_long_draws_begin_anywhere_in_the_generators_state():
    def draws(x, skipped, chance):
        torch.rand(skipped)
        return x.clone().bernoulli_(chance), torch.rand_like(x), x.clone().exponential_(3), torch.randn_like(x)

    settings = [(0, 0.0), (1, 1.0), (111, 0.3), (619, 1e-3), (620, 0.5), (621, 2**-21)]
    same_draws(
        draws, "native", *[(torch.empty(256 * (3 + skipped % 2) + skipped), skipped, p) for skipped, p in settings]
    )


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_draws_among_many_classes_see_eagers_rounding(backend, dtype):
    chances = (torch.rand(3, 20_000, generator=torch.Generator().manual_seed(0)) + 0.1).to(dtype)
    same_draws(lambda p: torch.multinomial(p, 500, replacement=True), backend, (chances,))


def test_this_build_of_pytorch_needs_no_call_back():
    assert all(map(twister.reproduces, twister._KINDS))


def test_a_draw_that_is_not_reproduced_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(twister, "reproduces", lambda kind: kind == "uniform")
    same_draws(lambda x: (F.dropout(x), torch.rand(2), torch.bernoulli(x)), "native", (torch.rand(3, 7),))


@ab.eager
def drawn_outside(x):
    return x + torch.randn(3).sum()


@BACKENDS
def test_draws_among_calls_of_python_and_before_a_failure(backend):
    def mixed(x, chances):
        for _ in range(x.size(0)):
            x = drawn_outside(x + torch.randn(())) + torch.poisson(x.abs()) + torch.rand_like(x)
        return x, torch.bernoulli(chances), torch.rand(1)

    same_draws(mixed, backend, *[(torch.ones(4), torch.tensor([0.5, 0.2, last, 0.1])) for last in (0.5, 1.5)])


def test_a_handler_sees_parameters_that_do_not_fit():
    def spread(x, deviation):
        try:
            return x.clone().normal_(0, deviation)
        except RuntimeError:
            return torch.rand_like(x)

    same_draws(spread, "torch", (torch.ones(3), 2.0), (torch.ones(3), -2.0))
    same_draws(lambda high: torch.randint(high, (4,), dtype=torch.bool), "native", (2,), (3,))


def test_layers_that_draw():
    lstm, gru = nn.LSTM(4, 5, 3, dropout=0.4, batch_first=True), nn.GRU(4, 5, 2, dropout=0.4, bidirectional=True)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)
    attention = nn.MultiheadAttention(4, 2, 0.3)

    def layers(x):
        rows = x[0].abs()
        return [
            *(lstm(x)[0], gru(x)[0], encoder(x), attention(x, x, x), F.dropout1d(x), F.alpha_dropout(x, 0.3, True)),
            *(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), F.dropout(x, 1.0), F.rrelu(x, training=True)),
            *(torch.multinomial(rows, 1), torch.multinomial(rows, 3), torch.multinomial(rows, 9, True)),
        ]

    same_draws(layers, "torch", (torch.randn(3, 6, 4),))


def test_draws_follow_the_order_of_memory():
    def fill(x, columns):
        parts = [x.clone() for _ in range(3)]
        parts[0][:, :columns].normal_()
        parts[1][::2].normal_(1, 2)
        parts[2].t().normal_()
        likes = [torch.randn_like(x), torch.rand_like(x.t()), F.dropout(x), torch.normal(x, 1.0), torch.bernoulli(x)]
        return parts, likes, x.clone().normal_(), torch.multinomial(x, 2)

    same_draws(fill, "torch", (torch.rand(6, 7), 4), (torch.rand(6, 7), 7), (torch.rand(7, 6).t(), 4))


def test_chances_fill_a_tensor_in_the_order_of_its_memory():
    same_draws(lambda x: x.t().clone().bernoulli_(x.t()), "torch", (torch.rand(6, 7),))


def test_a_checkpoint_draws_once():
    def loss(x):
        return checkpoint(lambda y: F.dropout(y) * torch.rand(()), x, use_reentrant=False).square().sum()

    x = torch.rand(20, requires_grad=True)
    found = [outcome(lambda f: torch.autograd.grad(f(x), x), f) for f in (ab.jit(loss, backend="native"), loss)]
    torch.testing.assert_close(*found)


def many_integers(n):
    return torch.stack([torch.randint(2**62, ()) for _ in range(n)])


def test_threads_share_one_stream():
    compiled, found = ab.jit(many_integers, backend="native"), []
    compiled(2)
    torch.manual_seed(0)
    jobs = [lambda: compiled(20_000)] * 2 + [lambda: many_integers(500)]
    threads = [threading.Thread(target=lambda job=job: found.append(job())) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.manual_seed(0)
    assert torch.equal(torch.cat(found).sort().values, torch.randint(2**62, (40_500,)).sort().values)


def test_fast_draws_are_repeatable_and_not_eagers():
    compiled = ab.jit(many_integers, backend="native")
    ab.set_fast_random(True)
    try:
        first, second = outcome(compiled, 5)[0], outcome(compiled, 5)[0]
    finally:
        ab.set_fast_random(False)
    assert torch.equal(first, second) and not torch.equal(first, outcome(many_integers, 5)[0])
    assert torch.equal(outcome(compiled, 5)[0], outcome(many_integers, 5)[0])
    with pytest.raises(TypeError, match="True or False"):
        ab.set_fast_random("no")


@BACKENDS
def test_draws_follow_an_order_that_only_a_run_can_tell(backend):
    def noisy(x, turns):
        for _ in range(turns):
            x = x.transpose(1, 2) + 1
        heads = x[None].transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return F.dropout(x), torch.randn_like(x), x.clone().normal_(), F.dropout(attended), x.clone().log_normal_()

    same_draws(noisy, backend, *[(torch.rand(3, 4, 5), turns) for turns in (2, 3)])


def test_draws_after_an_opaque_call():
    def noisy(x):
        return torch.randn_like(torch.nextafter(x, x + 1)), F.dropout(torch.fft.irfft(x, dim=0)), x.clone().cauchy_()

    same_draws(noisy, "torch", (torch.rand(6, 7),), (torch.rand(7, 6).t(),))


def test_draws_into_an_argument_with_gaps():
    def fill(x):
        return x.normal_().clone(), x.log_normal_().clone(), x.bernoulli_(0.5).clone(), x.uniform_()

    table = torch.zeros(8, 12)
    same_draws(lambda x: fill(x)[:3], "torch", *[(x,) for x in (table, table[:, :6], table[::2].t())])
    same_draws(lambda x: x.normal_().clone(), "torch", (table[0, ::2],), (table.view(-1)[::2],))


@BACKENDS
def test_a_handler_sees_chances_that_do_not_fit(backend):
    def toss(chances):
        try:
            first = torch.bernoulli(chances[0])
            return first + torch.empty_like(chances.t()).bernoulli_(chances.t()).sum()
        except RuntimeError:
            return torch.rand(2)

    rows = [[[0.5, 0.5], [0.1, 0.9]], [[0.5, 1.5], [0.1, 0.9]], [[0.5, 0.5], [0.1, -1.0]]]
    same_draws(toss, backend, *[(torch.tensor(each),) for each in rows])


def test_draws_fill_out_in_the_order_of_its_memory():
    def fill(x, rows):
        try:
            torch.rand(rows - 6)
        except RuntimeError:
            x = x / 2
        return [
            *(torch.rand(rows, 6, out=x.clone()), torch.randn(rows, 6, out=x.clone())),
            *(torch.bernoulli(x, out=x.clone()), torch.randint(9, (rows, 6), out=x.long())),
            *(torch.normal(x, 2.0, out=x.clone()), torch.normal(x, x, out=x.clone())),
        ]

    same_draws(fill, "torch", (torch.rand(7, 6), 7), (torch.rand(6, 5).t(), 5))
