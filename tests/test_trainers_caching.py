"""Gradient caching against plain autograd, and the optimisers against their formulas."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from dali_pipes.trainers import GradientCache, build_optimizer, quadruple_loss, warmup_cosine


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 8))


def loss_of(embeddings):
    return quadruple_loss(embeddings.unflatten(0, (-1, 4)), hard_weight=1.5, hard_fraction=0.1)


def assert_same_gradients(ours, theirs, atol=1e-5):
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, atol=atol, rtol=0, msg=name)


@pytest.mark.parametrize("chunk_size", [1, 5, 8, 100])
@pytest.mark.parametrize("shuffle", [True, False])
def test_equals_the_whole_batch(chunk_size, shuffle):
    model, plain, rows = network(), network(), torch.randn(24, 6)
    cache = GradientCache(model, chunk_size, shuffle=shuffle)
    cache.backward(loss_of(cache(rows)))
    loss_of(plain(rows)).backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("shuffle", [True, False])
def test_batch_norm_and_dropout_equal_autograd_on_the_same_chunks(shuffle):
    model = network(nn.BatchNorm1d(16), nn.Dropout(0.5))
    plain, rows = deepcopy(model), torch.randn(24, 6)

    torch.manual_seed(1)
    cache = GradientCache(model, 8, shuffle=shuffle)
    cache.backward(loss_of(cache(rows)))
    next_random = torch.rand(1)

    torch.manual_seed(1)
    order = torch.randperm(24) if shuffle else torch.arange(24)
    loss_of(torch.cat([plain(part) for part in rows[order].split(8)])[order.argsort()]).backward()

    assert_same_gradients(model, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert model[1].num_batches_tracked == 3
    assert next_random == torch.rand(1)


def test_both_passes_use_the_callers_autocast():
    model, plain, rows = network(), network(), torch.randn(24, 6)
    cache = GradientCache(model, 24, shuffle=False)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = cache(rows), plain(rows)
    assert ours.dtype == torch.bfloat16
    cache.backward(loss_of(ours))
    loss_of(theirs).backward()
    assert_same_gradients(model, plain, atol=0)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleDict({"a": network(), "b": network(nn.GELU()), "idle": network()})
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, inputs, tower):
        out = self.towers[tower](inputs["x"] * inputs["mask"])
        return {"out": out, "unused": out.sum(1), "guess": out.argmax(1)}


def test_several_calls_structured_values_and_a_parameter_of_the_loss():
    model, plain = Towers(), Towers()
    a, b = ({"x": torch.randn(n, 6), "mask": torch.rand(n, 6) > 0.2} for n in (7, 11))

    def loss(encode, scale):
        with torch.no_grad():
            target = encode(a, tower="idle")["out"]
        encode(b, tower="idle")
        first, second = encode(a, tower="a")["out"], encode(b, tower="b")["out"]
        return (scale * (first - target / 2) @ second.T).logsumexp(1).mean()

    cache = GradientCache(model, 3)
    cache.backward(loss(cache, model.scale))
    loss(plain, plain.scale).backward()
    assert_same_gradients(model, plain)


def test_inputs_that_cannot_be_chunked_are_refused():
    cache = GradientCache(network(), 4)
    with pytest.raises(ValueError, match=r"\(8, 6\), \(7, 6\)"):
        cache(torch.zeros(8, 6), torch.zeros(7, 6))
    with pytest.raises(ValueError, match="requires a gradient"):
        cache(torch.zeros(8, 6, requires_grad=True))


@pytest.mark.parametrize(("name", "factor"), [("sgd", 4), ("lars", 4), ("adamw", 2), ("lamb", 2)])
def test_rates_scale_and_only_matrices_decay(name, factor):
    model = network()
    optimizer = build_optimizer(
        model, name, batch_size=1024, learning_rate=0.1, weight_decay=0.5, rate_factors={"2.": 0.1}
    )
    group = {p: g for g in optimizer.param_groups for p in g["params"]}
    assert group[model[0].weight]["lr"] == pytest.approx(0.1 * factor)
    assert group[model[2].bias]["lr"] == pytest.approx(0.01 * factor)
    assert [group[p]["weight_decay"] for p in model.parameters()] == [0.5, 0, 0.5, 0]


@pytest.mark.parametrize(("name", "trust"), [("lars", 0.001), ("lamb", 1)])
@pytest.mark.parametrize("decay", [0, 1e-9])
def test_a_layer_moves_in_proportion_to_its_norm(name, trust, decay):
    model = network().double()
    before = model[0].weight.detach().clone()
    optimizer = build_optimizer(model, name, batch_size=256, learning_rate=0.1, weight_decay=decay)
    loss_of(model(torch.randn(24, 6).double())).backward()
    optimizer.step()
    moved = (model[0].weight - before).norm() / before.norm()
    assert moved.item() == pytest.approx(0.1 * trust, rel=1e-4)


def test_schedule():
    factors = [warmup_cosine(progress, 0.2) for progress in (0, 0.1, 0.2, 0.6, 1, 1.1)]
    assert factors == pytest.approx([0, 0.5, 1, 0.5, 0, 0])
    assert warmup_cosine(0, 0) == 1
