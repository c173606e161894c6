import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from dali_pipes.trainers import ranking
from dali_pipes.trainers.ranking import retrieval_scores, top_matches


def by_sorting(items, texts, owner):
    scores = (texts @ items.T).numpy()
    to_item = [list(np.argsort(-scores[i])).index(own) + 1 for i, own in enumerate(owner.tolist())]
    to_text = [
        list(owner.numpy()[np.argsort(-scores[:, item])]).index(item) + 1
        for item in owner.unique().tolist()
    ]
    return {"text_to_video": np.array(to_item), "video_to_text": np.array(to_text)}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("chunk", [1, 200, 1 << 24])
def test_scores_equal_those_of_a_full_sort(seed, chunk, monkeypatch):
    monkeypatch.setattr(ranking, "CHUNK_SCORES", chunk)
    torch.manual_seed(seed)
    items, owner = torch.randn(30, 6).double(), torch.randint(27, (70 + seed,))
    texts = items[owner] + torch.randn(len(owner), 6)
    scores, total = retrieval_scores(items, texts, owner), 0
    for name, ranks in by_sorting(items, texts, owner).items():
        assert scores[f"{name}_median_rank"] == np.median(ranks)
        for k in (1, 5, 10):
            assert scores[f"{name}_r{k}"] == pytest.approx(100 * np.mean(ranks <= k))
            total += 100 * np.mean(ranks <= k)
    assert scores["rsum"] == pytest.approx(total)
    expected = top_k_accuracy_score(owner, texts @ items.T, k=5, labels=range(30))
    assert scores["text_to_video_r5"] == pytest.approx(100 * expected)

    values, positions = top_matches(texts, items, 4)
    assert positions.tolist() == np.argsort(-(texts @ items.T).numpy())[:, :4].tolist()
    assert torch.allclose(values, (texts[:, None] * items[positions]).sum(2))


def test_a_collapsed_model_comes_last():
    scores = retrieval_scores(torch.ones(20, 3), torch.ones(20, 3), torch.arange(20))
    assert scores["rsum"] == 0
    assert scores["text_to_video_median_rank"] == 20


def test_one_text_describes_all_its_videos():
    items, texts = torch.tensor([[1, 0], [0.9, 0], [0, 1]]), torch.eye(2)[[0, 0, 1]]
    assert retrieval_scores(items, texts, torch.arange(3))["rsum"] < 600
    ids = torch.tensor([7, 7, 3])
    assert retrieval_scores(items, texts, torch.arange(3), text_ids=ids)["rsum"] == 600


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="finite"):
        top_matches(torch.full((1, 2), torch.nan), torch.eye(2))
    with pytest.raises(ValueError, match="shapes"):
        top_matches(torch.eye(3), torch.eye(2))
    with pytest.raises(ValueError, match="owner"):
        retrieval_scores(torch.eye(2), torch.eye(2), torch.tensor([0, -1]))
    assert top_matches(torch.eye(2), torch.eye(2), 10)[1].shape == (2, 2)
