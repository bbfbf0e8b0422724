"""Results have eager's strides and eager's sharing."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchlib import databases
from torchlib.compare import tensors_in
from torchlib.strides import differences, layouts

import anabranch as ab


def images(grad=False):
    x = torch.randn(2, 4, 6, 6)
    orders = [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2), (0, 1, 2, 3)]
    found = [x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)]) for order in orders]
    return [each.requires_grad_(grad) for each in (*found, found[1][:, :, ::2], found[1][:1], x[:1].expand(2, 4, 6, 6))]


def same_strides(target, inputs, backend="torch"):
    compiled = ab.jit(target, backend=backend)
    for x in inputs:
        got, want = compiled(x), target(x)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        assert layouts(got) == layouts(want), x.stride()
        if x.requires_grad:
            totals = [sum(y.square().sum() for y in tensors_in(each)) for each in (got, want)]
            torch.testing.assert_close(*(torch.autograd.grad(total, x) for total in totals), atol=1e-3, rtol=1e-3)
    assert compiled.captures == 1


def through_control_flow(x):
    y, steps = x * 2 if x.sum() > 0 else x.transpose(2, 3).contiguous().transpose(2, 3), []
    for _ in range(x.shape[0]):
        y = y.transpose(0, 1).relu() + 1
        steps.append(y.clone())
    return y, steps, torch.zeros_like(y), x.flatten(2) * 2, (x + 1)[:, -1], x.sum((2, 3), keepdim=True).expand_as(x)


@pytest.mark.parametrize("grad", [False, True])
def test_branches_loops_and_lists(grad):
    same_strides(through_control_flow, [*images(grad), *(-x for x in images(grad))])


def test_native_code():
    same_strides(lambda x: (x.exp(), [x.mT * 2], x.sort(1)[0]), [*images()[:2], *images()[:1] * 6], "native")


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_channels_last(weights):
    layers = [nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Upsample(scale_factor=2)]
    layers += [nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 8, 2), nn.PixelShuffle(2), nn.AvgPool2d(2)]
    model = nn.Sequential(*layers).to(memory_format=weights).eval()
    same_strides(model, images())
    same_strides(model, [images()[1][0][None]])
    same_strides(lambda x: (torch.cat([x, x], 1), torch.cat([x, x.contiguous()]), F.pad(x, (1, 1))), images())


def test_kept_state():
    class Keeper(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return self.last

    keeper, x = Keeper(), images()[1]
    assert ab.jit(keeper, backend="torch")(x) is keeper.last and keeper.last.stride() == x.stride()


def test_programs():
    program = ab.capture(lambda x: x * 2, torch.ones(2, 3))
    assert program(torch.ones(3, 2).t()).stride() == (1, 2)
    layer, x = nn.Conv2d(4, 2, 3).to(memory_format=torch.channels_last), images()[0]
    assert ab.capture(layer, x)(x).stride() == layer(x).stride()
    assert program(torch.ones(3, 2).numpy().T).flags.f_contiguous


def test_random_draws_fill_memory_in_order():
    def noisy(x):
        return F.dropout(x), torch.randn_like(x), torch.rand_like(x, memory_format=torch.contiguous_format)

    compiled = ab.jit(noisy, backend="torch")
    for x in images():
        got, want = (torch.manual_seed(0) and run(x) for run in (compiled, noisy))
        torch.testing.assert_close(got, want)
        assert layouts(got) == layouts(want)


def test_a_sample_of_operators():
    entries = {databases.name_of(entry): entry for entry in databases.load_databases()[0]}
    names = """add gt lerp where clone to full_like masked_fill sort cat stack __getitem__ nonzero tril scatter_add
        cumsum flip roll softmax linalg.inv nextafter erfinv index_select index_put nn.functional.conv2d
        nn.functional.batch_norm nn.functional.layer_norm nn.functional.max_pool2d nn.functional.interpolate.bilinear"""
    for name in random.Random(0).sample(names.split(), 20):
        assert not list(differences(entries[name], 1)), name


def test_views_that_only_pytorch_can_make():
    def parts(z):
        w = z * 2
        return z.real, w, torch.view_as_real(w).view(torch.int32)

    z = torch.tensor([1 + 2j])
    real, w, bits = ab.jit(parts)(z)
    real.zero_(), bits.zero_()
    assert z == 2j and w == 0


@pytest.mark.parametrize("name", ["returned", "picked", "carried"])
def test_other_uses_of_such_views_are_refused(name):
    def returned(z):
        return z.real[1:]

    def picked(z):
        (z.real if z.abs().sum() > 0 else z.imag).zero_()

    def carried(z):
        part, total = z.abs(), 0
        for _ in range(len(z)):
            z.mul_(2)
            total, part = total + part, z.real
        return total

    with pytest.raises(ab.CaptureError, match="test_strides.py"):
        ab.jit(locals()[name])(torch.tensor([1 + 2j, 3j]))


def test_products_without_a_sum():
    def products(x):
        image, row = x[0], x[0, :, 0, 0]
        equations = [("chw,chw->whc", image, image), ("chw,c->chw", image, row), ("nchw,c,kw->nhcw", x, row, image[0])]
        return [torch.einsum(*each) for each in equations]

    same_strides(products, images()[:3])


@ab.eager
def outside(x):
    return x * 2, x.transpose(1, 3).contiguous().transpose(1, 3), x.is_contiguous()


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_python_sees_and_gives_eagers_strides(backend):
    outside(images()[0])
    same_strides(lambda x: (outside(x), outside(x.mT)[0] + 1, torch.nextafter(x, x + 1)), images()[:2], backend)


def test_attention():
    def attend(x):
        query = x.transpose(1, 2)
        return [F.scaled_dot_product_attention(query, key, key) for key in (query, query[:1], x[:, :1, :4])]

    same_strides(attend, images())


def test_batch_norm_of_huge_elements_in_any_order():
    def normalise(x):
        running = torch.zeros(4), torch.ones(4)
        return F.batch_norm(x, *running, training=True, momentum=0.01), running[1] / 1e37

    same_strides(normalise, [x * 1e20 for x in images()[:3]] + [(images()[0] * 1e20)[:, :, ::2]])


def test_operators_with_rules_of_their_own():
    def assorted(x):
        rows, shares = x[0, 0], torch.tensor([0.2, 0.5])
        return [
            *(x.max(1), x.quantile(shares, 1), rows.unique(dim=1), x.rot90(0), x.rot90(1, (1, 2)), torch.rsub(x, rows)),
            *(F.pad(x, (0, -1)), F.pad(x, (0, len(x) - 1)), F.pad(x, (1, 1, 1, 1), "circular")),
            *(F.pad(x, (1, 1, 1, 1), "reflect"), F.interpolate(x[None], (2, 2, 2), mode="area")),
            *(F.max_pool1d(x[0], 2, return_indices=True), F.conv_transpose1d(x[0], x[0, :1].expand(x.size(2), -1, -1))),
            rows.to(memory_format=torch.contiguous_format),
        ]

    same_strides(assorted, images()[:3])


def test_only_a_channels_last_tensor_is_copied_to_the_contiguous_format():
    def raised(x):
        y = x * 2
        z = y.to(memory_format=torch.contiguous_format)
        z += 1
        return y, z

    same_strides(raised, images())


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1)])
@pytest.mark.parametrize("wanted", [torch.contiguous_format, torch.channels_last])
def test_to_copies_where_eager_guesses_another_format(shape, wanted):
    def raised(x):
        whole, part = x.to(memory_format=wanted), x[..., ::2].to(memory_format=wanted)
        whole += 1
        part *= 2
        return whole + 0, part + 0

    compiled = ab.jit(raised)
    for given in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(shape)
        ours, theirs = x.clone(memory_format=given), x.clone(memory_format=given)
        torch.testing.assert_close((compiled(ours), ours), (raised(theirs), theirs))


def test_contiguous_in_the_preserved_format_is_the_tensor_itself():
    x = torch.ones(2, 3)
    assert ab.jit(lambda x: x.contiguous(memory_format=torch.preserve_format).add_(1))(x) is x
    assert x.eq(2).all()


def test_spectra():
    def spectra(x):
        return torch.fft.fft(x, dim=1), torch.fft.rfft2(x), torch.fft.ihfftn(x, dim=(0, 2)), torch.fft.irfft(x, 12, 2)

    same_strides(spectra, images()[:3])
    same_strides(lambda x: spectra(x.mT if x.sum() > 0 else x * 2), [images()[1].abs(), -images()[2].abs()])


def test_an_axis_that_is_added_last_is_not_channels_last():
    same_strides(lambda x: F.max_unpool1d(*F.max_pool1d(x[0].mT * 2, 2, return_indices=True), 2), images()[:3])


def langevin(x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(F.linear(x.tanh(), torch.ones(2, 4)).square().sum(), x)
    return slope + torch.randn_like(slope)


def test_a_draw_like_a_gradient_is_eagers_or_refused():
    x, compiled = torch.randn(3, 4), ab.jit(langevin, backend="torch")
    torch.testing.assert_close(*(torch.manual_seed(0) and run(x) for run in (compiled, langevin)))
    with pytest.raises(ab.CaptureError, match=r"strides of a gradient[\s\S]*randn_like\(slope\)"):
        compiled(torch.randn(4, 3).t())


def test_gradients_lie_like_their_tensors():
    def gradients(x):
        x, y = x.detach().requires_grad_(), (x * 2).detach().requires_grad_()
        y.square().mean().backward()
        return torch.autograd.grad(x.square().sum(), x)[0], y.grad, torch.randn_like(y.grad) * 0

    same_strides(gradients, images()[:3])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_tensor_that_needs_no_copy_keeps_its_history_under_no_grad(layout):
    def kept(x):
        with torch.no_grad():
            same, real = x.contiguous(memory_format=layout), x.real
        return same * 2 + real * 5 + x

    same_strides(kept, images(grad=True)[:3])


def test_the_gradient_of_a_leaf_with_gaps_is_row_major():
    def gradient(x):
        y = (x * 2)[:, ::2].transpose(0, 1).requires_grad_()
        y.sin().sum().backward()
        return y.grad

    same_strides(gradient, images()[:1])


def test_a_returned_leaf_lies_in_the_tensor_that_it_was_made_of():
    def split(x):
        doubled = x * 2
        part = doubled[1:].detach().requires_grad_()
        return x.detach().requires_grad_(), doubled, part, part.square().sum()

    x = torch.ones(3)
    whole, doubled, part, loss = ab.jit(split)(x)
    loss.backward()
    x += 1
    doubled += 1
    assert (whole.tolist(), part.tolist(), part.grad.tolist()) == ([2, 2, 2], [3, 3], [4, 4])


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(("channels", "kernel"), [(1, 3), (3, 1)])
def test_a_weight_that_is_both_row_major_and_channels_last(backend, channels, kernel):
    model, x = nn.Sequential(nn.Conv2d(channels, 4, kernel), nn.Dropout()), torch.randn(2, channels, 5, 5)
    compiled = ab.jit(model, backend=backend)
    for layout in (torch.contiguous_format, torch.channels_last):
        model.to(memory_format=layout)
        for run in (*[compiled] * 3, ab.capture(model, x)):
            with torch.no_grad():
                got, want = ((torch.manual_seed(0), each(x))[1] for each in (run, model))
            torch.testing.assert_close(got, want)
            assert got.stride() == want.stride()


@pytest.mark.parametrize(
    "before",
    [
        *[lambda x: x, lambda x: x / 255, lambda x: 1 - x, torch.relu, torch.clone, nn.MaxPool2d(2)],
        *[nn.BatchNorm2d(1), nn.ZeroPad2d(1), nn.ReflectionPad2d(1), lambda x: x.contiguous()],
    ],
)
def test_an_image_of_one_channel_that_is_channels_last(before):
    convolve, x = nn.Conv2d(1, 4, 3), torch.randn(2, 1, 8, 8)
    same_strides(lambda x: convolve(before(x)), [x, x.to(memory_format=torch.channels_last), x])
    same_strides(lambda x: convolve(before(x.permute(0, 3, 1, 2).contiguous())), [torch.randn(2, 8, 8, 1)])


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("grad", [False, True])
def test_results_that_are_made_in_their_own_order(backend, grad):
    def f(x):
        y = x.flatten(2).transpose(1, 2).sigmoid()
        return y, y[:, 1:], (x * 2).permute(3, 1, 0, 2), x.mT.clone(), y.sum()

    same_strides(f, [*images(grad)[:2]] * 3, backend)
    x = images()[0]
    found = ab.jit(f, backend=backend)(x)
    assert found[0]._base is None and found[3].data_ptr() != x.data_ptr()
    assert ab.capture(f, x)(x.numpy())[2].strides == f(x)[2].numpy().strides


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_powers_of_a_number_and_lookups_by_a_transposed_index(backend):
    def f(x):
        index, table = (x * 8).long(), torch.arange(81.0).view(9, 9)
        lookups = table[0][index], table[index], table[:, index], table[index, 8 - index], table[index[0], index]
        return 2**x, torch.float_power(2, x), torch.nn.functional.rrelu(x), *lookups

    same_strides(f, [torch.rand(3, 4).t(), torch.rand(4, 3)], backend)


def test_lookups_along_some_axes_and_the_inverse_of_a_tensor():
    def f(x):
        index, first = (x[0, 0].abs() % 2).long().T, torch.tensor([1, 0])
        square = torch.eye(6).view(2, 3, 3, 2) + x[0, 0, :2, :3, None, None] / 9
        return x[index, index], x[:, index, index[0]], x[first, :, first], torch.linalg.tensorinv(square)

    same_strides(f, images()[:3])


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_tensors_of_one_list_that_lie_in_different_orders(backend):
    def f(items):
        for x in items:
            x.add_(torch.randn_like(x))
        return items[1] + items[0], *(items[k] * 2 for k in range(3))

    compiled = ab.jit(f, backend=backend)
    for turned in ((1,), (0, 2)):
        found = []
        for run in (f, compiled):
            torch.manual_seed(0)
            found.append(run([torch.rand(4, 3).T if k in turned else torch.rand(3, 4) for k in range(3)]))
        torch.testing.assert_close(*found)
        assert layouts(found[0]) == layouts(found[1])


@pytest.mark.parametrize(
    "equation", ["ab,bc,cd->da", "ebd,a->dba", "ae,dbe->ed", "d,dae->ad", "cba,ce->ebc", "c,dab,cae->eb", "a,e,abc->ba"]
)
def test_einsum_with_axes_that_one_operand_sums_and_with_several_operands(equation):
    terms = equation.partition("->")[0].split(",")
    operands = [torch.rand([2 + "abcde".index(label) for label in term]) for term in terms]
    with torch.backends.opt_einsum.flags(enabled=False):
        expected = torch.einsum(equation, *operands)
    found = ab.jit(lambda *operands: torch.einsum(equation, *operands), backend="torch")(*operands)
    torch.testing.assert_close(found, expected, check_stride=True)


def test_einsum_widens_the_integers_that_it_sums():
    x = torch.ones(2, 3, dtype=torch.int32)
    torch.testing.assert_close(ab.jit(lambda x: torch.einsum("ij->i", x), backend="torch")(x), torch.einsum("ij->i", x))


@pytest.mark.parametrize("shape", [(5, 3, 4), (5, 3, 4, 6), (2, 3, 4, 5, 6)])
def test_stack_and_rms_norm_keep_channels_last_where_eager_does(shape):
    def f(x):
        return [*(torch.stack([x, x * 2], axis) for axis in range(x.dim() + 1)), F.rms_norm(x, x.shape[-1:])]

    x = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(ab.jit(f, backend="torch")(x), f(x), check_stride=True)


def test_an_alias_of_a_permuted_argument_is_not_the_argument():
    x = torch.randn(3, 4).t()
    _, itself, *aliases = ab.jit(lambda x: (x.clone(), x, x.detach(), x[:]), backend="torch")(x)
    assert itself is x
    assert all(alias is not x and alias.data_ptr() == x.data_ptr() for alias in aliases)


def test_an_image_that_has_the_format_already_is_itself():
    x = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert ab.jit(lambda x: x.contiguous(memory_format=torch.channels_last), backend="torch")(x) is x
