"""The four views from audio or sensor series: here, generated two-channel recordings.

python examples/signals.py
"""

import numpy as np
import torch

from dali_pipes.signals import SignalPairLoader
from dali_pipes.trainers import quadruple_loss

RATE, SIZE = 16_000, 250


def recording(number: int) -> np.ndarray:
    """(2, samples): a hum, and a louder whistle at 7 kHz that dropping samples would alias."""
    time = np.arange(RATE + 1000 * number) / RATE
    hum = np.sin(2 * np.pi * ((100 + 20 * number) * time + np.array([[0], [0.25]])))
    return hum + 2 * np.sin(2 * np.pi * 7000 * time)


def main() -> None:
    loader = SignalPairLoader([recording(n) for n in range(16)], batch_size=8, frames=8, size=SIZE)

    batch = next(iter(loader))
    print(batch)
    print(f"Signal {batch.video[0]} hums at {100 + 20 * batch.video[0]} Hz. The loudest tone is")
    for name, clip, firsts in zip(batch.views, batch.clips[0], batch.frame_index[0], strict=True):
        pitch = torch.fft.rfft(clip[0]).abs().argmax() * RATE / clip.shape[1]
        print(f"{pitch:6.0f} Hz at stride {(firsts[1] - firsts[0]) // SIZE} in the {name}")

    torch.manual_seed(0)
    encoder = torch.nn.Sequential(
        torch.nn.Conv1d(2, 32, 64, stride=16),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool1d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(32, 16),
    )
    optimizer = torch.optim.Adam(encoder.parameters(), 0.003)
    for epoch in range(10):
        for batch in loader:
            embeddings = encoder(batch.clips.flatten(0, 1)).unflatten(0, batch.valid.shape)
            loss = quadruple_loss(embeddings, video=batch.video, valid=batch.valid)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 3 == 0:
            print(f"Epoch {epoch}: loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
