"""The quadruple loss against fixed values and against the formula written as loops."""

import math
import subprocess
import sys

import pytest
import torch

from dali_pipes.trainers import quadruple_loss

ANGLES = torch.tensor([[0, 20, 50, 70], [90, 100, 150, 130], [200, 230, 180, 260]]).double()
UNITS = torch.stack([ANGLES.deg2rad().cos(), ANGLES.deg2rad().sin()], dim=-1)


def by_loops(embeddings, temperature, video, valid, hard_weight, hard_fraction):
    count, views, _ = embeddings.shape
    unit = embeddings / embeddings.norm(dim=-1, keepdim=True)
    present = sum(any(row) for row in valid.tolist())
    losses = []
    for i in range(count):
        if not (valid[i, 0] and valid[i, 1]):
            continue
        e = (unit @ unit[i, 0] / temperature).exp()
        own = [e[i, v] for v in range(2, views) if valid[i, v]]
        others = [
            e[j, v]
            for j in range(count)
            for v in range(views)
            if valid[j, v] and video[j] != video[i]
        ]
        others.sort(key=torch.Tensor.item, reverse=True)
        hard = math.floor(hard_fraction * views * (present - 1))
        total = e[i, 1] + hard_weight * sum(own + others[:hard]) + sum(others[hard:])
        losses.append(-(e[i, 1] / total).log())
    return sum(losses) / len(losses) if losses else 0 * embeddings.sum()


@pytest.mark.parametrize(
    ("views", "keywords", "expected"),
    [
        (4, {}, 1.2319804562),
        (2, {}, 0.3113112150),
        (4, {"hard_weight": 1.5, "hard_fraction": 0.25}, 1.4857545785),
        (4, {"video": torch.tensor([7, 7, 3])}, 0.9745257268),
    ],
)
def test_fixed_values(views, keywords, expected):
    loss = quadruple_loss(3 * UNITS[:, :views], 0.5, **keywords)
    assert loss.item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_value_and_gradient_match_loops(seed):
    torch.manual_seed(seed)
    count, views = 1 + seed % 6, 2 + seed % 4
    embeddings = torch.randn(count, views, 5, dtype=torch.float64, requires_grad=True)
    video, valid = torch.randint(5, (count,)), torch.rand(count, views) > 0.25
    arguments = (embeddings, 0.2, video, valid, [1, 1.5, 0.5][seed % 3], seed % 5 / 4)
    ours, theirs = quadruple_loss(*arguments), by_loops(*arguments)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(quadruple_loss(*arguments, across_ranks=False), theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, embeddings) for x in (ours, theirs)))


def test_filler_changes_nothing_even_if_it_holds_nan():
    padded = torch.cat([UNITS, torch.full((2, 4, 2), torch.nan)]).requires_grad_()
    valid = (torch.arange(5) < 3)[:, None].expand(5, 4)
    loss = quadruple_loss(padded, 0.5, valid=valid, hard_weight=1.5, hard_fraction=0.25)
    loss.backward()
    assert loss.item() == pytest.approx(1.4857545785, abs=1e-9)
    assert padded.grad[:3].isfinite().all() and (padded.grad[3:] == 0).all()


@pytest.mark.parametrize("valid", [True, False])
def test_no_negative_gives_zero(valid):
    embeddings = torch.randn(3, 2, 4, requires_grad=True)
    loss = quadruple_loss(embeddings, video=torch.zeros(3), valid=torch.full((3, 2), valid))
    loss.backward()
    assert loss == 0 and (embeddings.grad == 0).all()


def test_logits_stay_float32_under_autocast():
    embeddings = torch.randn(8, 4, 16).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        loss = quadruple_loss(embeddings, 0.01)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(quadruple_loss(embeddings.double(), 0.01).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"embeddings": UNITS[:, 0]}, r"\(B, V, D\).*\(3, 2\)"),
        ({"valid": torch.ones(3)}, r"valid must have shape \(3, 4\)"),
        ({"video": torch.ones(4)}, r"video must have shape \(3,\)"),
        ({"temperature": 0}, "temperature must be above 0, got 0"),
        ({"hard_weight": -1}, "hard_weight"),
        ({"hard_fraction": 2}, "from 0 to 1, got 2"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        quadruple_loss(**{"embeddings": UNITS} | keywords)


def test_the_loss_needs_only_torch():
    code = "import sys; from dali_pipes.trainers import quadruple_loss; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"av", "numba", "pydantic", "rich", "sklearn", "timm", "torchvision"}
