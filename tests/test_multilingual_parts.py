"""The multilingual trainer's losses, candidates, encoder and retrieval, each by itself."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dali_pipes.errors import DataError
from dali_pipes.sources import Caption
from dali_pipes.trainers import weak_pair_loss
from dali_pipes.trainers.image_text import shapes
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.multilingual.candidates import Candidates
from dali_pipes.trainers.multilingual.fusion import Fusion
from dali_pipes.trainers.multilingual.loss import candidate_losses
from dali_pipes.trainers.multilingual.matching import fit_matcher, retrieval_by_language
from dali_pipes.trainers.multilingual.settings import MultilingualSettings

JOINT = torch.tensor([[[0, 0], [0.6, 0.8], [2, 0], [0, 3]]], dtype=torch.float64)
TEXT = torch.tensor([[[0, 0], [0.9, 1.2], [0, 1], [4, 0]]], dtype=torch.float64)


def settings(**values):
    encoder = f"{shapes.__name__}:image_encoder"
    return MultilingualSettings.parse({"data": "none", "image_encoder": encoder} | values)


def corpus_of(captions, features=None):
    paths = [Path(str(number)) for number in range(len(captions))]
    return Corpus(paths, captions, features)


def test_fixed_values():
    expected = [0.4076059644, 0.2749135179, 1.0045969023]
    assert [x.item() for x in candidate_losses(JOINT, TEXT)] == pytest.approx(expected, abs=1e-9)
    assert weak_pair_loss(JOINT, TEXT).item() == pytest.approx(sum(expected[:2]), abs=1e-9)
    assert weak_pair_loss(JOINT, TEXT, kl_weight=0).item() == pytest.approx(expected[0], abs=1e-9)


@pytest.mark.parametrize("temperature", [None, 0.3])
def test_value_and_gradient_match_torchs_own_losses(temperature):
    torch.manual_seed(0)
    joint, text = (x.requires_grad_() for x in torch.randn(2, 6, 5, 3, dtype=torch.float64))
    valid = torch.ones(6, 5, dtype=torch.bool)
    valid[1, 3] = valid[2, 2:] = valid[3, 1] = False

    def logits(rows):
        if temperature:
            return F.cosine_similarity(rows[:1], rows[1:]) / temperature
        return -torch.cdist(rows[:1], rows[1:])[0]

    losses = []
    for row in (0, 1, 2, 4, 5):
        fused, alone = (logits(x[row, valid[row]]).log_softmax(0) for x in (joint, text))
        losses.append(F.kl_div(alone.detach(), fused, reduction="sum", log_target=True) - fused[0])
    spoilt = torch.where(valid[..., None], joint, math.nan)
    ours = weak_pair_loss(spoilt, text, temperature=temperature, valid=valid)
    theirs = torch.stack(losses).mean()
    torch.testing.assert_close(ours, theirs)
    gradient, to_text = torch.autograd.grad(ours, [joint, text], allow_unused=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(theirs, joint)[0])
    assert to_text is None


@pytest.mark.parametrize("negatives", [0, 2])
@pytest.mark.parametrize("temperature", [None, 0.1])
def test_gradients_are_finite_at_distance_zero_in_a_batch_of_one(negatives, temperature):
    same = torch.ones(1, 2 + negatives, 3, requires_grad=True)
    loss = sum(candidate_losses(same, same, temperature)).sum()
    assert loss.item() == pytest.approx(2 * math.log(1 + negatives))
    assert torch.autograd.grad(loss, same)[0].isfinite().all()


@pytest.mark.parametrize("pairs", ["all", "strict", "weak"])
def test_candidates_follow_the_rules(pairs):
    random = np.random.default_rng(1)
    captions = [
        tuple(
            Caption(f"{word} {language}", str(language), [None, 0, 1][random.integers(3)])
            for word in random.choice(40, random.integers(1, 6), replace=False)
            for language in random.choice(["en", "de", "fr"], 1)
        )
        for _ in range(40)
    ]
    corpus = corpus_of(captions)
    candidates = Candidates(corpus, settings(pairs=pairs, negatives=3, positives=2))

    def kind(a, b):
        if a.language != b.language:
            return "strict" if a.group is not None and a.group == b.group else "weak"
        return None

    wanted = {"strict", "weak"} if pairs == "all" else {pairs}
    usable = [i for i, c in enumerate(captions) if wanted & {kind(a, b) for a in c for b in c}]
    assert candidates.images.tolist() == usable
    drawn, seen = candidates.draw(candidates.images, random), set()
    assert drawn.valid.all() and (drawn.texts[::2, 0] == drawn.texts[1::2, 0]).all()
    for image, rows, _, strict in zip(*drawn, strict=True):
        anchor, positive, *negatives = corpus.texts_at(rows)
        assert (corpus.owner[rows[:2]] == image).all()
        assert kind(anchor, positive) == ("strict" if strict else "weak")
        assert all(n.language == positive.language and n not in captions[image] for n in negatives)
        seen.add(kind(anchor, positive))
    assert seen == wanted


def test_a_translation_that_is_listed_twice_is_never_a_weak_pair():
    own = (Caption("A dog .", "en"), Caption("a dog.", "en", 5), Caption("Ein Hund.", "de", 5))
    candidates = Candidates(corpus_of([own]), settings())
    assert candidates.counts == {"strict": 1}
    assert not candidates.draw(candidates.images, np.random.default_rng(0)).valid[0, 2:].any()
    with pytest.raises(DataError, match=r"no image has captions in two languages.* are und"):
        Candidates(corpus_of([("one", "two")]), settings())


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "distilbert"])
def test_the_untrained_encoder_is_the_text_model(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    shapes.write_text_model(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, initializer_range=0.3, **sizes)
    whole = transformers.AutoModel.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    model = Fusion(settings(text_encoder=str(tmp_path)), torch.device("cpu")).eval()
    texts = [" ".join(["der Kreis ist rot"] * (1 + n % 5)) for n in range(70)]
    tokenize = model.encoder("text").text.tokenizer
    alone = [whole(tokenize(x, return_tensors="pt").input_ids)[0].mean(1) for x in texts[:5]]
    for _ in ("computed", "cached"):
        torch.testing.assert_close(
            model.embed_texts(texts), torch.cat(alone * 14), atol=1e-4, rtol=0
        )
        model.keep(texts)

    corpus = corpus_of([(text,) for text in texts], torch.randn(70, 128))
    every = torch.arange(70)
    joint = model.embed_pairs(corpus, every, every)
    one = model.embed_pairs(corpus, every[7:8], every[7:8])
    torch.testing.assert_close(joint[7:8], one, atol=1e-4, rtol=0)
    assert not torch.allclose(joint[0], joint[5], atol=1e-2)  # one text, two images
    with pytest.raises(ValueError, match="fusion_layers must be a whole number from 1 to 3"):
        Fusion(settings(text_encoder=str(tmp_path), fusion_layers=4), torch.device("cpu"))


@pytest.mark.parametrize(
    ("sees", "least", "most"), [((1, 1), 80, 100), ((1, 0), 0, 16), ((0, 1), 0, 16)]
)
def test_retrieval_needs_both_the_image_and_the_text(sees, least, most):
    torch.manual_seed(0)
    meaning = torch.randn(600, 6)
    said = meaning + 0.1 * torch.randn(600, 6)
    corpus = corpus_of([(Caption(str(n), "de" if n < 300 else "en"),) for n in range(600)])

    def embed_pairs(corpus, images, texts):
        return torch.cat(
            [sees[0] * meaning[images], sees[1] * said[texts], torch.ones(len(texts), 1)], 1
        )

    model = SimpleNamespace(embed_pairs=embed_pairs)
    matcher = fit_matcher(model, corpus, corpus.languages["en"])
    scores = retrieval_by_language(model, matcher, corpus)["de"]
    assert (
        least <= scores["text_to_image_r1"] <= most and least <= scores["image_to_text_r1"] <= most
    )
