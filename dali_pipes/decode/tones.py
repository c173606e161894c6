"""HDR to SDR, as a colour table for FFmpeg's `lut3d`.

Reference white (203 nits, ITU-R BT.2408) lands near SDR white, and brighter light rolls off. The
curve is fixed, so a frame's pixels depend on no metadata and on no other frame. FFmpeg's scaler can
map tones too, but takes seconds to start, on each thread and for each frame size.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_POINTS = 41
_WHITE_NITS = 203
_KNEE = 0.6  # of white; darker light is left as it is
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def _nits_of_pq(signal: Floats) -> Floats:
    root = signal ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return 10_000 * ratio ** (8192 / 1305)


def _nits_of_hlg(signal: Floats) -> Floats:
    """On the nominal display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * scene * (scene @ _BT2020_LUMA)[:, None] ** 0.2


NITS = {16: _nits_of_pq, 18: _nits_of_hlg}
"""By FFmpeg's code for the transfer curve: (N, 3) BT.2020 signals in 0..1 to light."""


@cache
def cube(transfer: int) -> str:
    """The text of a .cube file from BT.2020 RGB with this curve to BT.709 RGB."""
    signal = np.indices((_POINTS,) * 3).reshape(3, -1).T[:, ::-1] / (_POINTS - 1)
    light = np.maximum(NITS[transfer](signal) @ _BT2020_TO_BT709.T / _WHITE_NITS, 0)
    # Scaling all channels alike keeps the hue.
    peak = np.maximum(light.max(1, keepdims=True), _KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    values = tuple((light ** (1 / 2.4)).ravel().tolist())
    return f"LUT_3D_SIZE {_POINTS}\n" + "%.4f %.4f %.4f\n" * len(signal) % values
