"""Generated pictures of shapes, with captions in three languages, and tiny encoders for them."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import nn

from dali_pipes.atomic import replacing

SIZE = 32
LANGUAGES = ("en", "de", "fr")
COLOURS = {
    (220, 40, 40): ("red", "rot", "rouge"),
    (40, 200, 60): ("green", "grün", "vert"),
    (50, 80, 230): ("blue", "blau", "bleu"),
    (230, 220, 50): ("yellow", "gelb", "jaune"),
    (240, 240, 240): ("white", "weiß", "blanc"),
    (160, 60, 200): ("purple", "lila", "violet"),
}
SIDES = (("left", "links", "à gauche"), ("right", "rechts", "à droite"))
HEIGHTS = (("at the top", "oben", "en haut"), ("at the bottom", "unten", "en bas"))
SHAPES = (
    ("the disc is", "der Kreis ist", "le disque est"),
    ("the bar is", "der Balken ist", "le trait est"),
)


def write_shapes(folder: Path, train: int = 384, val: int = 96) -> Path:
    """Write pictures and their list, which has the splits "train" and "val", unless it is there.

    An image has one row of translations, which say everything, and one more caption that says less.
    """
    listed, random, rows = folder / "captions.jsonl", np.random.default_rng(0), []
    if listed.exists():
        return listed
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(train + val):
        colour = list(COLOURS)[random.integers(len(COLOURS))]
        shape, side, height = random.integers(2, size=3).tolist()
        x, y = (8 + 16 * np.array([side, height]) + random.integers(-1, 2, 2)).tolist()
        picture = Image.fromarray(random.integers(30, 60, (SIZE, SIZE, 3), np.uint8))
        if shape:
            ImageDraw.Draw(picture).rectangle((x - 6, y - 2, x + 6, y + 2), colour)
        else:
            ImageDraw.Draw(picture).ellipse((x - 6, y - 6, x + 6, y + 6), colour)
        picture.save(folder / f"{number}.png")
        row = {"file_name": f"{number}.png", "split": "train" if number < train else "val"}
        words = list(zip(SHAPES[shape], COLOURS[colour], HEIGHTS[height], SIDES[side], strict=True))
        full = ["{} {}, {} {}".format(*own) for own in words]
        rows.append(row | dict(zip(LANGUAGES, full, strict=True)))
        rows.append(row | {LANGUAGES[number % 3]: " ".join(words[number % 3][:2])})
    with replacing(listed) as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
    return listed


def image_encoder() -> nn.Module:
    """Two convolutions whose output keeps each quarter of the picture apart."""
    layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    encoder = nn.Sequential(*layers, nn.BatchNorm2d(32), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    encoder.preprocessing = {"size": SIZE}  # type: ignore[assignment]
    return encoder


def write_text_model(folder: Path) -> None:
    """Write an untrained BERT of two layers that knows the captions' words, unless it is there."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    if (folder / "tokenizer.json").exists():
        return
    phrases = (" ".join(each) for each in (*COLOURS.values(), *SIDES, *HEIGHTS, *SHAPES))
    words = sorted(set(re.findall(r"\w+", " ".join(phrases))))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", *words]
    sizes: dict[str, Any] = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)).save_pretrained(
        folder
    )
    numbers = {word: number for number, word in enumerate(words)}
    BertTokenizer(numbers, do_lower_case=False).save_pretrained(folder)
