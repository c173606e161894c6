import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.mixture import GaussianMixture

from dali_pipes.trainers import soft_margin_loss
from dali_pipes.trainers.retrieval import losses
from dali_pipes.trainers.retrieval.losses import Similarities
from dali_pipes.trainers.retrieval.mixture import Mixture, posteriors


def exact(values):
    return torch.tensor(values, dtype=torch.float64)


def close(found, expected):
    torch.testing.assert_close(found, exact(expected), atol=1e-9, rtol=0)


def test_the_worked_example():
    matrix = exact(
        [[0.8, 0.3, 0.65, 0.1], [0.2, 0.5, 0.45, 0.4], [0.4, 0.35, 0.3, 0.5], [0, 0.25, 0.2, 0.4]]
    )
    clean, scores = (
        exact([[0.95, 0.8, 0.1, 0.3], [0.9, 0.7, 0.2, 0.6]]),
        Similarities.of_matrix(matrix),
    )
    close(3 * scores.triplet(0.2), [0.05, 0.3, 1.95, 0.55])
    assert [losses.SUBSETS[i] for i in losses.subsets(clean)] == ["clean", "clean", "noisy", "hard"]
    match = losses.predicted_match(scores.lead(), 0.2)
    close(match, [1, 0.875, 0, 0.7916666667])
    labels = losses.soft_labels(clean, torch.stack([match, exact([0.9, 0.6, 0.1, 0.5])]))
    close(labels[0], [1, 0.9625, 0.05, 0.8052083333])
    close(labels[1, :2], [0.95 + 0.05 * 0.9, 0.8 + 0.2 * 0.6])
    close(losses.soft_margins(labels[0]), [0.2, 0.1816168745, 0.0027115212, 0.1196821640])
    close(soft_margin_loss(matrix, labels[0]), 0.2470847389)


@pytest.mark.parametrize("seed", range(5))
def test_losses_equal_loops_that_skip_shared_videos_and_captions(seed):
    torch.manual_seed(seed)
    videos, texts = F.normalize(torch.randn(2, 9, 1, 4), dim=-1)
    video, text = torch.randint(5, (2, 9))
    counted, labels = torch.arange(9) < 8, torch.rand(9)
    matrix, entropies, hinges = videos[:, 0] @ texts[:, 0].T, [], []
    for i in range(8):
        rivals = [j for j in range(8) if video[j] != video[i] and text[j] != text[i]]
        sides = matrix[i, [i, *rivals]], matrix[[i, *rivals], i]
        entropies.append(sum(-(side / 0.1).log_softmax(0)[0] for side in sides) / 2)
        margin = 0.2 * (10 ** labels[i] - 1) / 9
        hinges.append(sum(max([0, *(margin - side[0] + side[1:])]) for side in sides))
    found = Similarities.across_ranks(videos, texts, video, text, counted).info_nce(0.1)
    assert found[0, :8].tolist() == pytest.approx(np.array(entropies), abs=1e-5)
    loss = soft_margin_loss(matrix[:8, :8], labels[:8], video=video[:8], text=text[:8])
    assert loss.item() == pytest.approx(np.mean(hinges), abs=1e-6)


def test_no_negatives_give_zero_and_labels_get_no_gradient():
    matrix, labels = torch.rand(3, 3, requires_grad=True), torch.rand(3, requires_grad=True)
    scores = Similarities.of_matrix(matrix, torch.zeros(3))
    loss = soft_margin_loss(matrix, labels, video=torch.zeros(3))
    loss = loss + scores.info_nce(0.01).sum() + scores.triplet(0.2).sum()
    loss.backward()
    assert loss == 0 and not matrix.grad.any() and labels.grad is None
    assert soft_margin_loss(matrix.bfloat16(), labels).dtype == torch.float32
    with pytest.raises(ValueError, match="labels must be from 0 to 1"):
        soft_margin_loss(matrix, torch.tensor([0, 1, torch.nan]))


@pytest.mark.parametrize("deviations", [(0.1, 0.9), (0.9, 0.1), (0.5, 0.5)])
def test_the_posterior_is_sklearns_but_never_rises(deviations):
    rng = np.random.default_rng(0)
    values = np.sort(np.r_[rng.normal(2, deviations[0], 300), rng.normal(5, deviations[1], 700)])
    mixture = Mixture.fit(values)
    assert mixture.means == pytest.approx([2, 5], abs=0.2)
    assert (np.diff(mixture.clean(np.linspace(-20, 30, 500))) <= 1e-12).all()
    scaled = ((values - values[0]) / np.ptp(values))[:, None]
    theirs = GaussianMixture(2, reg_covar=5e-4, random_state=0, tol=1e-6).fit(scaled)
    expected = theirs.predict_proba(scaled)[:, theirs.means_.argmin()]
    assert np.abs(mixture.clean(values) - expected).mean() < 0.01


@pytest.mark.parametrize("values", [np.zeros(50), np.arange(3.0)])
def test_a_degenerate_fit_means_all_clean(values):
    clean, mixtures = posteriors(np.stack([values, values]))
    assert (clean == 1).all() and mixtures == [None, None]
