"""Many short rows: stored by columns, reduced twice in one kernel, and added up by group."""

import math

import pytest
import torch
import torch.nn.functional as F
from native.programs import calls_of, hot, seeded, statements  # noqa: F401

from anabranch.backends.native import loops
from anabranch.backends.native.loops import routines


def copies_once(code):
    """Whether a loop allocates a copy in its first iteration, and keeps it."""
    return bool(calls_of(code, routines.NEW))


def spoilt(x, number):
    x = x.clone()
    x[5, -1] = number
    return x


@pytest.mark.parametrize(("rows", "width", "groups"), [(200, 8, 10), (67, 3, 9), (256, 20, 33)])
def test_clustering_by_a_one_hot_matrix(rows, width, groups):
    def cluster(points, centres):
        for _ in range(centres.shape[0] // 4):
            nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
            member = F.one_hot(nearest, centres.shape[0]).float()
            centres = member.T @ points / member.sum(0).clamp(min=1)[:, None]
        return centres

    points = torch.randn(rows, width)
    calls = [(x, points[:groups].clone()) for x in (points, spoilt(points, math.inf), spoilt(points, math.nan))]
    sizes = [buffer.size for each in statements(hot(cluster, *calls), loops.Statement) for buffer in each.allocates]
    large = [size for size in sizes if size in range(4 * rows * groups, 4 * (rows + 32) * groups)]
    assert len(large) == 1, "only the one-hot matrix is stored, for points that are not finite"


def test_a_label_that_names_no_group_adds_to_none():
    def totals(labels, values):
        member = torch.arange(9)[:, None] == labels[None]
        return member.double() @ values, member.sum(1), member.float().sum(0)

    values = torch.randn(70, 3, dtype=torch.float64)
    hot(totals, (torch.randint(-3, 12, (70,)), values), (torch.full((70,), 9), spoilt(values, math.inf)))


@pytest.mark.parametrize(("rows", "width", "groups"), [(128, 4, 6), (45, 2, 17), (1000, 5, 3)])
def test_a_mixture_is_fitted_by_columns(rows, width, groups):
    def fit(x, mean, rounds: int):
        share = torch.zeros(x.shape[0], mean.shape[0])
        for _ in range(rounds):
            share = (-((x[:, None] - mean) ** 2).sum(-1)).softmax(1)
            if share.sum() > 0:
                mean = share.T @ x / share.sum(0)[:, None] + share.reshape(-1)[1] + share[torch.tensor([1, 0])].sum()
            x = x + 0 * share[:, :1] if rounds > 5 else x
        return mean, share

    x = torch.randn(rows, width)
    hot(fit, *((x, x[:groups].clone(), rounds) for rounds in (2, 0, 6)), (spoilt(x, math.nan), x[:groups].clone(), 2))


@pytest.mark.parametrize("shape", [(40, 3, 5), (33, 20, 7), (64, 5, 40)])
def test_reductions_within_reductions(shape):
    def function(x, w):
        return (
            (x * w).sum(2).amax(1),
            x.abs().amax(1).sum(1),
            (x - w).square().sum(2).min(1),
            (x + 1).argmax(2).sum(1),
            (x[..., None] * w[0]).sum(3).amin(2).sum(1),
        )

    x, w = torch.randn(shape), torch.randn(shape[1:])
    hot(function, (x, w), (spoilt(x, math.nan), w), (spoilt(x, -math.inf), w))


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("rows", [5, 16, 75])
def test_masked_rows_need_no_list_of_places(rows, width):
    def step(x, v, t, mask):
        x, v, t = x.clone(), v.clone(), t.clone()
        t[mask] += (x[mask] + t[mask, None] * v[mask]).norm(dim=1)
        x[mask] = torch.cat([x[mask][:, 1:], x[mask][:, :1] * 2], 1) - v[0] + torch.ones_like(v[mask])
        v[~mask] = x[1]
        v[mask, -1] *= -0.5
        v[:, 0] -= t
        return x, v, t

    x, v, t = torch.randn(rows, width), torch.randn(rows, width), torch.randn(rows)
    code = hot(step, *((x, v, t, mask) for mask in (t > 0, t > 99, t < 99, t[1:] > 0)))
    assert not calls_of(code, routines.NONZERO)


def test_masked_rows_that_depend_on_each_other_keep_their_meaning():
    def step(x, mask, other):
        a, b, c, d = x.clone(), x.clone(), x.clone(), x.clone()
        a[mask] = x[mask] - x[mask].sum(0)
        b[mask] = x[mask].flip(0) + x[mask][:1]
        c[mask] = x[mask][:, 0]
        d[mask] = other
        return a, b, c, d

    x, places = torch.randn(40, 3), torch.arange(40)
    hot(step, *((x, places % every == 1, other) for every in (13, 40, 2) for other in (x[:3], x[:1], x[:, :1])))


def test_a_stacked_list_has_a_known_length():
    def cluster(points, centres, n: int):
        for _ in range(n):
            labels = (points[:, None] - centres).norm(dim=-1).argmin(1)
            centres = torch.stack([points[labels == k].mean(0) for k in range(centres.shape[0])])
        parts, few = [centres], []
        for i in range(1, centres.shape[0]):
            for _ in range(points.shape[1]):
                parts += [centres * i, centres]
            few.append(centres[i])
            if centres[i, 0] > 0:
                break
        return torch.cat(parts, 1), torch.stack(few)

    points = torch.randn(70, 2)
    assert copies_once(hot(cluster, *((points, points[at : at + 6].clone(), 3) for at in (0, 9, 20))))


def test_columns_of_a_matrix_come_from_one_copy():
    def descend(matrix, rest):
        for j in range(-2, matrix.shape[1]):
            rest = rest - (matrix[:, j] @ rest) * matrix.T[j] / 50
        return rest

    assert copies_once(hot(descend, (torch.randn(37, 50), torch.randn(37))))


def test_a_copy_by_columns_follows_the_tensor_that_an_outer_loop_changes():
    def function(x, w, n: int):
        for _ in range(n):
            for _ in range(n):
                w = w + (x[:, None] - w).square().sum(-1).amin(1).mean() / 50
            x = x * 0.5 + w[0]
        return x, w

    assert copies_once(hot(function, (torch.randn(96, 6), torch.randn(5, 6), 3)))


def test_a_copy_by_columns_that_a_task_made_serves_the_next_trip(monkeypatch):
    def function(x, w, v, n: int):
        for _ in range(n):
            w, v = w + (x[:, None] - w).square().sum(-1).amin(1).mean() / 50, (v @ v).tanh()
        return w, v

    monkeypatch.setenv("ANABRANCH_HAND_OFF", "1")
    code = hot(function, (torch.randn(96, 6), torch.randn(5, 6), torch.randn(9, 9), 3))
    assert copies_once(code) and statements(code, loops.Parallel)


@pytest.mark.parametrize("rows", [41, 200])
def test_jammed_iterations_fill_one_short_row(rows):
    def overlap_and_add(chosen, pieces):
        return torch.where(chosen.T[:, :, None], pieces, 0).sum(1)

    hot(overlap_and_add, (torch.rand(5, rows) < 0.5, torch.randn(5, 10)))
