"""The operators on their own: for torch, CuPy and NumPy arrays, and inside a DALI graph."""

from dali_pipes.ops.graph import GraphViews, dali_views
from dali_pipes.ops.tensors import blend, disturb, frame_skip, tile_noise

__all__ = ["GraphViews", "blend", "dali_views", "disturb", "frame_skip", "tile_noise"]
