import numpy as np
import pytest
import torch
from PIL import Image

from dali_pipes.trainers.pretrained import (
    ImageEncoder,
    TextEncoder,
    cached,
    encode_texts,
    files_digest,
    weights_digest,
)

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXTS = ["a dog", "a cat and a dog and a cat", "cat"]
CPU = torch.device("cpu")


def save_tokenizer(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "cat", "and"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)


def test_a_text_is_the_mean_of_its_tokens_whatever_shares_its_batch(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)).eval()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    encoder = TextEncoder(str(tmp_path)).eval()
    alone = [encoder.tokenizer(text, return_tensors="pt") for text in TEXTS]
    expected = torch.cat([model(**tokens).last_hidden_state.mean(1) for tokens in alone])
    assert torch.allclose(encode_texts(encoder, TEXTS, CPU), expected, atol=1e-5)
    assert TextEncoder(str(tmp_path), 4).tokenize(TEXTS)["input_ids"].shape == (3, 4)


def test_a_classifier_gives_its_class_token_and_its_own_preprocessing(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size=16, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(tmp_path)
    encoder = ImageEncoder(str(tmp_path)).eval()
    how = encoder.preprocessing
    assert (how.size, how.interpolation, how.zoom) == (16, "bilinear", 1)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    ours = torch.tensor((pixels / 255 - how.mean) / how.std).float().permute(2, 0, 1)[None]
    theirs = model.vit(**processor(Image.fromarray(pixels), return_tensors="pt"))
    assert torch.allclose(encoder(ours), theirs.last_hidden_state[:, 0], atol=1e-5)
    assert ImageEncoder(str(tmp_path), size=32)(torch.zeros(2, 3, 32, 32)).shape == (2, 8)


def test_both_towers_of_clip_keep_their_shared_space(tmp_path):
    text = SMALL | {"vocab_size": 9, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    vision = SMALL | {"image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=5)
    model = transformers.CLIPModel(config).eval()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    transformers.CLIPImageProcessor(size=20, crop_size=16).save_pretrained(tmp_path)
    images, texts = ImageEncoder(str(tmp_path)), TextEncoder(str(tmp_path))
    assert (images.preprocessing.size, images.preprocessing.zoom) == (16, 1.25)
    pictures, tokens = torch.randn(2, 3, 16, 16), texts.tokenize(TEXTS)
    expected = model(pixel_values=pictures, **tokens)
    unit = torch.nn.functional.normalize
    assert torch.allclose(unit(images(pictures)), expected.image_embeds, atol=1e-5)
    assert torch.allclose(unit(texts(**tokens)), expected.text_embeds, atol=1e-5)


def test_a_timm_folder(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_resnet").eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    encoder, pictures = ImageEncoder(str(tmp_path)).eval(), torch.randn(2, 3, 32, 32)
    expected = model.forward_head(model.forward_features(pictures), pre_logits=True)
    assert torch.allclose(encoder(pictures), expected)
    assert encoder.preprocessing.mean == model.pretrained_cfg["mean"]


def test_what_cannot_be_loaded_is_named(tmp_path):
    for build, name in [(ImageEncoder, "no_such_net"), (TextEncoder, "torch.nn:Identity")]:
        with pytest.raises(ValueError, match=name):
            build(name)


def test_the_cache_follows_weights_and_files_and_outlives_damage(tmp_path):
    module, file, calls = torch.nn.Linear(2, 2), tmp_path / "a.mp4", []
    file.write_bytes(b"1")

    def read():
        def compute():
            calls.append(1)
            return {"features": torch.tensor(len(calls))}

        key = {"weights": weights_digest(module), "files": files_digest([file])}
        return int(cached(key, compute, tmp_path / "kept")["features"])

    assert (read(), read()) == (1, 1)
    module.bias.data += 1
    assert (read(), read()) == (2, 2)
    file.write_bytes(b"12")
    assert read() == 3
    for kept in (tmp_path / "kept").iterdir():
        kept.write_bytes(kept.read_bytes()[:100])
    assert (read(), read()) == (4, 4)
