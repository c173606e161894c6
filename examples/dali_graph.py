"""The four views inside your own DALI graph, from generated videos.

python examples/dali_graph.py
"""

import tempfile
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_pipes import ops
from dali_pipes.synthetic import scene, write_video

GPU = torch.cuda.is_available()


@pipeline_def(batch_size=4, num_threads=2, device_id=0 if GPU else None, seed=0)
def contrastive(files: list[str]) -> Any:
    encoded, _ = fn.readers.file(files=files, random_shuffle=True, initial_fill=8, name="files")
    videos = fn.decoders.video(encoded, device="mixed" if GPU else "cpu")
    views = ops.dali_views(videos, frames=8, size=112)
    return views.clips, views.valid


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{seed}.mp4" for seed in range(8)]
        for seed, path in enumerate(files):  # DALI decodes VP9 on the CPU too
            write_video(path, scene(seed, 32, (160, 160)), codec="libvpx-vp9", deadline="realtime")

        batches = DALIGenericIterator(contrastive(files), ["clips", "valid"], reader_name="files")
        for (batch,) in batches:
            clips, valid = batch["clips"], batch["valid"]
            print(f"clips {tuple(clips.shape)} on {clips.device}; {valid.sum()} valid views")


if __name__ == "__main__":
    main()
