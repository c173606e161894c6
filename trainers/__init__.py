"""Losses, large-batch tools and the training loop.

Names load on first use, so that a loss needs only torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_pipes.trainers.caching import GradientCache as GradientCache
    from dali_pipes.trainers.distributed import gather as gather
    from dali_pipes.trainers.distributed import mean_over_ranks as mean_over_ranks
    from dali_pipes.trainers.image_text.loss import CNInfoNCE as CNInfoNCE
    from dali_pipes.trainers.image_text.loss import cn_info_nce as cn_info_nce
    from dali_pipes.trainers.loop import fit as fit
    from dali_pipes.trainers.method import Method as Method
    from dali_pipes.trainers.multilingual.loss import weak_pair_loss as weak_pair_loss
    from dali_pipes.trainers.optimizers import build_optimizer as build_optimizer
    from dali_pipes.trainers.optimizers import warmup_cosine as warmup_cosine
    from dali_pipes.trainers.ranking import retrieval_scores as retrieval_scores
    from dali_pipes.trainers.ranking import top_matches as top_matches
    from dali_pipes.trainers.retrieval.commands import Retriever as Retriever
    from dali_pipes.trainers.retrieval.losses import soft_margin_loss as soft_margin_loss
    from dali_pipes.trainers.rows import RowLoader as RowLoader
    from dali_pipes.trainers.selection.rules import select_pairs as select_pairs
    from dali_pipes.trainers.settings import TrainSettings as TrainSettings
    from dali_pipes.trainers.video.loss import quadruple_loss as quadruple_loss

_MODULES = {
    "CNInfoNCE": "image_text.loss",
    "GradientCache": "caching",
    "Method": "method",
    "Retriever": "retrieval.commands",
    "RowLoader": "rows",
    "TrainSettings": "settings",
    "build_optimizer": "optimizers",
    "cn_info_nce": "image_text.loss",
    "fit": "loop",
    "gather": "distributed",
    "mean_over_ranks": "distributed",
    "quadruple_loss": "video.loss",
    "retrieval_scores": "ranking",
    "select_pairs": "selection.rules",
    "soft_margin_loss": "retrieval.losses",
    "top_matches": "ranking",
    "warmup_cosine": "optimizers",
    "weak_pair_loss": "multilingual.loss",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
