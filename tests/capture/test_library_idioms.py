"""What libraries do around their tensors: dispatch by name, binding arguments, reading errors, probing PyTorch."""

import inspect
import pickle
import struct

import pytest
import torch
import torch.nn.functional as F
from support import agree
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import anabranch as ab


class OtherDefault(nn.Module):
    def __call__(self, x, scale=10.0):
        return super().__call__(x, scale)

    def forward(self, x, scale=1.0):
        return x * scale


class FilledIn(OtherDefault):
    def __call__(self, *args, **kwargs):
        return nn.Module.__call__(self, *args, **{"scale": 10.0} | kwargs)


class OtherOrder(nn.Module):
    def __call__(self, a, b):
        return super().__call__(b=b, a=a)

    def forward(self, b, a):
        return a - b


def test_a_module_with_its_own_call_gets_the_arguments_as_they_were_passed():
    x = torch.arange(3.0)
    assert ab.jit(OtherDefault(), backend="torch")(x).tolist() == [0, 10, 20]
    assert ab.jit(FilledIn(), backend="torch")(x).tolist() == [0, 10, 20]
    assert ab.jit(OtherOrder(), backend="torch")(a=x, b=2 * x).tolist() == [0, -1, -2]
    assert ab.capture(OtherDefault(), x, scale=3.0)(x).tolist() == [0, 10, 20]
    assert ab.capture(OtherOrder(), x, 2 * x)(b=2 * x, a=x).tolist() == [0, -1, -2]
    with pytest.raises((TypeError, ab.InputError), match="scale"):
        ab.capture(FilledIn(), x, scale=3.0)(x)


def test_loops_that_add_axes():
    def widened(x):
        a = b = c = x.sum()
        while a.dim() < 4:
            a = a.view(*a.shape, 1)
        while len(b.shape) != 5:
            b = b[..., None]
        while c.ndim < 6:
            c = c.view(*c.shape, 1)
        return a * b * c * x

    agree(widened)
    assert "loop" not in str(ab.capture(widened, torch.ones(2)).module)


def test_a_loop_whose_variable_changes_its_rank_once():
    def settle(x):
        error = torch.tensor(100.0)
        while error.abs().max() > 0.1:
            x = x / 2
            error = x
        return error

    agree(settle)


class Reducer:
    def sum_0(self, x):
        return x.sum()

    def sum_1(self, x):
        return -x.sum()

    def max_0(self, x):
        return x.max()

    max_1 = max_0


def test_a_method_is_picked_by_a_formatted_name():
    reducer = Reducer()

    def reduce(x):
        kind = "sum" if x.sum() > 0 else "max"
        return getattr(reducer, f"{kind}_{len(x) % 2}")(x)

    agree(reduce)


def test_arguments_are_bound_by_a_signature():
    def shifted(x, by=1.0, *rest, twice=False):
        return x + by * (1 + twice) + sum(rest)

    signature = inspect.signature(shifted)

    def call(x):
        bound = signature.bind(x, twice=True)
        bound.apply_defaults()
        bound.arguments["by"] = x.sum()
        try:
            signature.bind(by=x)
        except TypeError:
            return shifted(*bound.args, **bound.kwargs), list(signature.bind_partial(by=x).arguments)

    agree(call)


def test_constants_are_packed_into_bytes():
    def keyed(x, **options):
        cache = {pickle.dumps(options): x * struct.unpack("f", struct.pack("f", 0.1))[0]}
        return cache[pickle.dumps(options)]

    def shared(x):
        row = [1]
        return pickle.dumps([row, row])

    agree(lambda x: keyed(x, diagonal=True))
    agree(shared)


def searching(phrase):
    def search(x):
        try:
            if x.sum() > 0:
                raise RuntimeError(f"got {x.shape} with {x * 2} at {x.sum():.2f}, too large")
            return x
        except RuntimeError as error:
            return x + 1 if phrase in str(error) else x + 2

    return search


@pytest.mark.parametrize("phrase", ["too large", "out of memory", "Expected all tensors", "too small", ""])
def test_a_message_is_searched_for_a_phrase_that_its_values_cannot_change(phrase):
    agree(searching(phrase))


@pytest.mark.parametrize("phrase", ["got torch", "with tensor", "5, too", "nan", ") at 1"])
def test_a_phrase_that_its_values_may_spell_is_refused(phrase):
    with pytest.raises(ab.CaptureError, match="looked into"):
        ab.jit(searching(phrase), backend="torch")(torch.ones(2))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.rebuilt = torch.ones(1), -1, 0

    def forward(self, x):
        if self.weight._version != self.seen:
            self.seen, self.rebuilt = self.weight._version, self.rebuilt + 1
        y = x * self.weight
        return y, y._version


def test_a_version_counter_shows_a_write_between_calls():
    module = Cached()
    compiled = ab.jit(module, backend="torch")
    for writes, rebuilt in ((0, 1), (0, 1), (2, 2), (1, 3), (0, 3), (1, 4)):
        for _ in range(writes):
            module.weight.add_(1)
        assert compiled(torch.ones(2))[1] == 0
        assert (module.rebuilt, module.seen) == (rebuilt, module.weight._version)


@pytest.mark.parametrize("function", [lambda x: (x * 2).add_(1)._version, lambda x: x[0]._version])
def test_a_version_counter_that_the_graph_cannot_know_is_refused(function):
    with pytest.raises(ab.CaptureError, match="_version"):
        ab.jit(function, backend="torch")(torch.ones(2))


def test_a_version_counter_that_another_argument_may_share_is_refused():
    whole = torch.zeros(4)
    with pytest.raises(ab.CaptureError, match="may write"):
        ab.jit(lambda whole, part: (part.add_(1), whole._version), backend="torch")(whole, whole[:2])


def test_python_sees_the_kernels_that_a_block_picks():
    allows_flash = ab.eager(lambda: torch.backends.cuda.flash_sdp_enabled())

    def ask():
        with sdpa_kernel(SDPBackend.MATH):
            inside = allows_flash()
        return inside, allows_flash()

    compiled = ab.jit(ask, backend="torch")
    assert [compiled() for _ in range(3)] == [(False, True)] * 3


@pytest.mark.parametrize("kernels", [SDPBackend.MATH, [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]])
def test_a_block_that_picks_kernels_of_attention(kernels):
    def attend(x):
        q = x.transpose(1, 2)
        with sdpa_kernel(kernels):
            y, allows_flash = F.scaled_dot_product_attention(q, q, q), torch.backends.cuda.flash_sdp_enabled()
        return y, y.is_contiguous(), allows_flash, torch.backends.cuda.flash_sdp_enabled()

    agree(attend, lambda: [(torch.randn(2, length, 3, 4),) for length in (5, 7)])


def test_a_call_that_leaves_a_kernel_switched_off_is_refused():
    with pytest.raises(ab.CaptureError, match="flash attention"):
        ab.jit(lambda x: torch.backends.cuda.enable_flash_sdp(False) or x, backend="torch")(torch.ones(1))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_call_of_the_wrong_rank_fails_only_where_it_is_made():
    agree(lambda x: torch.bincount((x[None] if x.sum() > 5 else x).abs().long()))


def test_a_scaled_product_in_half_precision_rounds_once():
    def step(a):
        return torch.addmm(a, a, a, beta=-4.775, alpha=2.0315)

    a = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(ab.jit(step, backend="torch")(a), step(a))


@pytest.mark.parametrize("placeholder", [None, 0, 0.0])
def test_a_list_of_placeholders_is_filled_and_then_joined(placeholder):
    def backwards(x):
        rows, squares = [placeholder] * len(x), [None] * len(x)
        for place in range(len(x)):
            rows[-1 - place], squares[place] = x[place] * 2, place * place % len(x)
        return torch.stack(rows), torch.tensor(squares), x[squares]

    compiled = agree(backwards)
    x = torch.ones(4, requires_grad=True)
    assert torch.autograd.grad(compiled(x)[0] @ torch.arange(4.0), x)[0].tolist() == [6, 4, 2, 0]


def test_a_none_that_is_left_in_such_a_list_is_an_error():
    def gap(x):
        rows = [None] * len(x)
        for place in range(1, len(x)):
            rows[place] = x[place]
        return torch.stack(rows)

    with pytest.raises(ab.CaptureError, match="placeholder"):
        ab.jit(gap, backend="torch")(torch.ones(3))
