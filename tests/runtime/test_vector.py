import functools
import platform

import numpy as np
import pytest
import scipy.special
import torch
from runtime.c_kernels import arguments

from anabranch.backends.native.build import link

REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "erf": lambda x: scipy.special.erf(x.astype(np.float64)),
    "erfc": lambda x: scipy.special.erfc(x.astype(np.float64)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **{name: getattr(np, name) for name in ("exp2", "log2", "log1p", "expm1", "tan", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh", "sin", "cos", "tan")},
}
ONLY_FLOAT32 = ("asin", "acos", "atan", "erfc")
# Every vector width that this processor can run.
TARGETS = [()]
if platform.machine() == "x86_64":
    TARGETS += [("-mno-avx512f",), ("-mno-avx",)]
TEMPLATE = """
void {name}_{suffix}(ab_real_{suffix} *x, ab_real_{suffix} *y, int64_t size) {{
    for (int64_t i = 0; i < size; i += AB_LANES_{suffix}) {{
        int count = size - i < AB_LANES_{suffix} ? size - i : AB_LANES_{suffix};
        ab_vec_{suffix} v = ab_load_part_{suffix}(x + i, count, x[i]);
        ab_store_part_{suffix}(y + i, {result}, count);
    }}
}}
"""
SQUARE = """
void transpose_and_sum_$(ab_real_$ *x, ab_real_$ *transposed, ab_real_$ *sums) {
    ab_vec_$ rows[AB_LANES_$], others[AB_LANES_$];
    for (int i = 0; i < AB_LANES_$; i++) rows[i] = others[i] = ab_load_$(x + i * AB_LANES_$);
    ab_transpose_$(rows);
    for (int i = 0; i < AB_LANES_$; i++) ab_store_$(transposed + i * AB_LANES_$, rows[i]);
    ab_store_$(sums, ab_sum_each_$(others, AB_LANES_$));
}
"""


@functools.cache
def library(target):
    results = {name: f"ab_{name}_$(v)" for name in [*REFERENCES, "exp_term", "erf_term", "gelu_slope"]}
    results |= {f"fold_{name}": f"ab_splat_$(ab_fold_{name}_$(v))" for name in ("max", "min", "sum")}
    functions = [
        TEMPLATE.format(name=name, suffix=suffix, result=result.replace("$", suffix))
        for name, result in results.items()
        for suffix in ("f32", "f64")[: 1 if name in (*ONLY_FLOAT32, "gelu_slope") else 2]
    ]
    functions += [SQUARE.replace("$", suffix) for suffix in ("f32", "f64")]
    source = "".join(['#include "vector.h"\nint vector_bytes(void) { return AB_VECTOR_BYTES; }', *functions])
    return link.load([link.Unit(source, ("-O2", *target))])


def apply(target, name, x):
    y = torch.full((len(x) + 1,), 77, dtype=x.dtype)
    library(target)[f"{name}_f{8 * x.element_size()}"](*arguments(x, y, len(x)))
    assert y[-1] == 77
    return y[:-1]


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.float32) for name in REFERENCES]
    + [(name, np.float64) for name in REFERENCES if name not in ONLY_FLOAT32],
)
def test_functions_are_within_four_units_in_the_last_place(name, dtype, target):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, np.log(limits.max)]
    spread = [rng.uniform(0, top, 8001) for top in (0.01, 2, 10, 110, 750)]
    spread += [np.arange(5300) * (np.pi / 2), rng.uniform(0, 2e6, 2001), 1 + rng.normal(0, 1e-4, 2001)]
    x = np.concatenate([edges, *spread]).astype(dtype)
    x = np.concatenate([x, -x, np.frombuffer(rng.bytes(80_000), dtype)])
    found = apply(target, name, torch.from_numpy(x)).numpy()
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        error = np.abs(found - exact) / np.spacing(np.abs(rounded))
    special = ~np.isfinite(rounded) | (x == 0)
    np.testing.assert_array_equal(found[special], rounded[special])
    assert (np.signbit(found) == np.signbit(rounded))[(x == 0) & ~np.isnan(rounded)].all()
    # As in PyTorch, a sigmoid is 0 once the exponential in it overflows.
    underflows = (rounded < limits.tiny) & (found < limits.tiny) if name == "sigmoid" else False
    assert error[~(special | underflows)].max() <= 4


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_term_of_a_softmax_is_exact_beside_the_largest(target):
    x = -torch.cat([torch.linspace(0, 120, 50_001), torch.logspace(-45, 38, 999)])
    assert (apply(target, "exp_term", x).double() - x.double().exp()).abs().max() <= 1.5 * 2**-23
    edges = torch.tensor([0.0, -0.0, -torch.inf, torch.inf, torch.nan, 3e38])
    torch.testing.assert_close(apply(target, "exp_term", edges), edges.exp(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_sigmoid_vanishes_where_pytorchs_does(target):
    x = torch.linspace(-90, -86, 401)
    torch.testing.assert_close(apply(target, "sigmoid", x).log(), x.sigmoid().log())


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_slope_of_a_gelu_is_exact_beside_one_and_keeps_its_tail(target):
    def slope(x):
        return torch.autograd.grad(torch.nn.functional.gelu(x.requires_grad_()).sum(), x)[0]

    x = torch.cat([torch.linspace(0, 14, 50_001), torch.logspace(-45, 38, 999)])
    x, tail = torch.cat([x, -x]), torch.linspace(-12, -4, 999)
    assert (apply(target, "gelu_slope", x).double() - slope(x.double())).abs().max() <= 3 * 2**-23
    torch.testing.assert_close(apply(target, "gelu_slope", tail).double(), slope(tail.double()), rtol=0.02, atol=0)
    assert apply(target, "gelu_slope", torch.tensor([-torch.inf, torch.inf, torch.nan])).isnan().all()


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_erf_of_a_gelu_is_exact_beside_one(target):
    x = torch.cat([torch.linspace(0, 6, 50_001), torch.logspace(-45, 38, 999)])
    x = torch.cat([x, -x])
    assert (apply(target, "erf_term", x).double() - x.double().erf()).abs().max() <= 2 * 2**-23
    edges = torch.tensor([0.0, -0.0, -torch.inf, torch.inf, torch.nan, 4.0, -4.0, -3e38])
    torch.testing.assert_close(apply(target, "erf_term", edges), edges.erf(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_folds_see_every_lane_and_pass_nan_on(dtype, target):
    lanes = library(target).vector_bytes() // dtype.itemsize
    rows = torch.randint(-99, 99, (3 * lanes, lanes)).to(dtype)
    rows[:lanes].fill_diagonal_(torch.nan)
    for name, expected in {"max": rows.amax(1), "min": rows.amin(1), "sum": rows.sum(1)}.items():
        torch.testing.assert_close(apply(target, f"fold_{name}", rows.flatten())[::lanes], expected, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_square_is_transposed_and_its_rows_are_summed(dtype, target):
    lanes = library(target).vector_bytes() // dtype.itemsize
    x = torch.arange(lanes * lanes, dtype=dtype).square().view(lanes, lanes)
    transposed, sums = torch.empty_like(x), torch.empty_like(x[0])
    library(target)[f"transpose_and_sum_f{8 * dtype.itemsize}"](*arguments(x, transposed, sums))
    assert transposed.equal(x.T) and sums.equal(x.sum(1))
