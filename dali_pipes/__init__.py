"""A fast data loader for contrastive video training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dali_pipes import presets
from dali_pipes.errors import DataError
from dali_pipes.presets import QUADRUPLE
from dali_pipes.recipe import Augment, TileNoise, View

if TYPE_CHECKING:
    from dali_pipes.loaders.batch import PairBatch
    from dali_pipes.loaders.images import ImageTextLoader
    from dali_pipes.loaders.pair import VideoPairLoader
    from dali_pipes.loaders.text import VideoTextLoader
    from dali_pipes.sources import Record

__all__ = [
    "QUADRUPLE",
    "Augment",
    "DataError",
    "ImageTextLoader",
    "PairBatch",
    "Record",
    "TileNoise",
    "VideoPairLoader",
    "VideoTextLoader",
    "View",
    "presets",
]

# These bring in torch, Numba or PyAV, so they load on first use.
_HOMES = {
    "ImageTextLoader": "loaders.images",
    "VideoTextLoader": "loaders.text",
    "PairBatch": "loaders.batch",
    "Record": "sources",
    "VideoPairLoader": "loaders.pair",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dali_pipes' has no attribute {name!r}")
    return getattr(import_module(f"dali_pipes.{_HOMES[name]}"), name)
