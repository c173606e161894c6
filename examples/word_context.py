"""CN-InfoNCE on a word and its context: words that are used alike come out alike.

python examples/word_context.py [TEXT_FILE]

Without a file, it learns from generated sentences.
"""

import random
import re
import sys
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from dali_pipes.trainers import CNInfoNCE

WINDOW = 2
TOPICS = [
    ("dog cat horse goat", "eats chews sniffs", "grass hay bread"),
    ("bus train tram lorry", "leaves reaches passes", "town harbour airport"),
    ("violin flute piano horn", "plays repeats begins", "music scales songs"),
]


def generated_text() -> str:
    choose = random.Random(0).choice
    return " ".join(choose(slot.split()) for _ in range(3000) for slot in choose(TOPICS))


def main() -> None:
    text = Path(sys.argv[1]).read_text(encoding="utf-8") if sys.argv[1:] else generated_text()
    tokens = re.findall(r"\w+", text.lower())
    words = [word for word, _ in Counter(tokens).most_common()]
    numbers = {word: number for number, word in enumerate(words)}
    windows = torch.tensor([numbers[token] for token in tokens]).unfold(0, 2 * WINDOW + 1, 1)

    torch.manual_seed(0)
    word, context = nn.Embedding(len(words), 32), nn.EmbeddingBag(len(words), 32)
    criterion = CNInfoNCE(temperature=0.2)
    optimizer = torch.optim.Adam(nn.ModuleList([word, context, criterion]).parameters(), 0.03)
    for epoch in range(3):
        for batch in windows[torch.randperm(len(windows))].split(128):
            middle, around = batch[:, WINDOW], torch.cat([batch[:, :WINDOW], batch[:, -WINDOW:]], 1)
            # Two uses of one word are not each other's negatives.
            loss = criterion(word(middle), context(around), ids=middle)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"Epoch {epoch}: loss {loss.item():.2f}, w {criterion.weight.item():.2f}")

    vectors = nn.functional.normalize(word.weight.detach())
    for own, scores in zip(words, vectors[:12] @ vectors.T, strict=False):
        print(f"{own}: {' '.join(words[other] for other in scores.topk(3).indices[1:])}")


if __name__ == "__main__":
    main()
