"""CN-InfoNCE against its fixed values and against loops."""

import math

import pytest
import torch
import torch.nn.functional as F

from dali_pipes.trainers import CNInfoNCE, GradientCache, cn_info_nce


def unit(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float64).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def by_loops(x, y, temperature, weight, ids, valid):
    x, y, losses = F.normalize(x), F.normalize(y), []
    rows = valid.nonzero()[:, 0].tolist()
    for anchors, others in ((x, y), (y, x)):
        for i in rows:
            negatives = [others[j] for j in rows if (ids[i] != ids[j]).all()]
            centre = [weight * sum(negatives) / len(negatives)] if negatives else []
            logits = torch.stack([others[i], *negatives, *centre]) @ anchors[i] / temperature
            losses.append(-logits.log_softmax(0)[0])
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("weight", "expected"),
    [(None, 0.2032547457), (1, 0.2739791625), (2, 0.2549112452), (0, 0.3235765477)],
)
def test_fixed_values(weight, expected):
    x, y = unit(10, 80, 200), 3 * unit(0, 100, 170)
    assert cn_info_nce(x, y, 0.5, weight).item() == pytest.approx(expected, abs=1e-9)
    assert CNInfoNCE(0.5, weight)(x, y).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_value_and_gradient_match_loops(seed):
    torch.manual_seed(seed)
    count = seed + 1
    x, y = torch.randn(2, count, 5, dtype=torch.float64)
    learnt = [t.requires_grad_() for t in (x, y, *torch.rand(2, dtype=torch.float64) + 0.1)]
    ids, valid = torch.randint(6, (count, 2)), torch.rand(count) < 0.8
    valid[0] = True
    spoilt = torch.where(valid[:, None], x, math.nan)
    ours = cn_info_nce(spoilt, *learnt[1:], ids=ids, valid=valid)
    theirs = by_loops(*learnt, ids, valid)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(z, learnt, materialize_grads=True) for z in (ours, theirs)]
    torch.testing.assert_close(*gradients)
    gap = cn_info_nce(x, y, 0.2) - cn_info_nce(x, y, 0.2, None)
    assert 0 <= gap <= (math.log(count / (count - 1)) if count > 1 else 0)


@pytest.mark.parametrize(("count", "ids"), [(1, None), (3, torch.zeros(3))])
def test_no_negative_gives_zero_and_finite_gradients(count, ids):
    x, criterion = torch.ones(count, 4, requires_grad=True), CNInfoNCE()
    loss = criterion(x, x, ids)
    loss.backward()
    assert loss == 0
    assert all((t.grad == 0).all() for t in (x, *criterion.parameters()))


def test_logits_stay_float32_under_autocast():
    x, y = torch.randn(2, 6, 8).bfloat16()
    with torch.autocast("cpu"):
        inside = cn_info_nce(x, y)
    assert inside == cn_info_nce(x.float(), y.float())


def test_gradient_caching_reaches_the_weight_and_the_temperature():
    torch.manual_seed(0)
    parts = torch.nn.ModuleList([torch.nn.Linear(4, 4), CNInfoNCE()])
    (model, criterion), (x, y) = parts, torch.randn(2, 7, 4)
    expected = torch.autograd.grad(criterion(model(x), model(y)), list(parts.parameters()))
    cache = GradientCache(model, 3)
    cache.backward(criterion(cache(x), cache(y)))
    torch.testing.assert_close([p.grad for p in parts.parameters()], list(expected))


def test_the_temperature_stays_above_its_floor_and_can_leave_it():
    criterion = CNInfoNCE(0.01)
    for push in (0, -0.5):
        criterion.log_temperature.data += push
        assert criterion.temperature >= 0.00999
        assert torch.autograd.grad(criterion.temperature, criterion.log_temperature)[0] != 0


@pytest.mark.parametrize(
    "wrong",
    [{"y": torch.ones(2, 2)}, {"temperature": 0}, {"ids": torch.ones(2)}, {"valid": torch.ones(1)}],
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=rf"{next(iter(wrong))} must be"):
        cn_info_nce(**{"x": torch.ones(3, 2), "y": torch.ones(3, 2)} | wrong)
