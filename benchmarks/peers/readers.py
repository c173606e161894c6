"""Each library's quickest way to some frames of a video, in one call or one forward pass.

A reader takes a path, a function from the frame count to sorted frame numbers, and a device.
It returns those frames as (N, 3, H, W) uint8.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch

Choose = Callable[[int], list[int]]
Reader = Callable[[str, Choose, str], torch.Tensor]

_SEEK_BEYOND = 250  # frames; x264's default keyframe interval


def _torchcodec(path: str, choose: Choose, device: str) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1, device=device)
    return decoder.get_frames_at(choose(len(decoder))).data


def _decord(path: str, choose: Choose, device: str) -> torch.Tensor:
    import decord

    reader = decord.VideoReader(path, num_threads=1)
    with decord.bridge.use_torch():
        return reader.get_batch(choose(len(reader))).permute(0, 3, 1, 2)


def _pyav(path: str, choose: Choose, device: str) -> torch.Tensor:
    import av

    from dali_pipes.media import open_container

    with open_container(path) as container:
        stream: Any = container.streams.video[0]
        stream.codec_context.thread_count = 1
        rate, start = stream.guessed_rate, stream.start_time or 0
        wanted = choose(stream.frames or int((container.duration or 0) * rate / av.time_base))
        ticks = 1 / (rate * stream.time_base)
        converter = av.video.reformatter.VideoReformatter()
        frames: list[np.ndarray] = []
        position = -_SEEK_BEYOND - 1
        for number in wanted:
            if number - position > _SEEK_BEYOND:
                container.seek(start + int(number * ticks), stream=stream)
                decoded = container.decode(stream)
                frame: Any = next(decoded)
                position = round(((frame.pts or 0) - start) / ticks)
            while position < number:
                frame, position = next(decoded, frame), position + 1
            frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def _opencv(path: str, choose: Choose, device: str) -> torch.Tensor:
    import cv2

    cv2.setNumThreads(0)
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    wanted, position = choose(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))), 0
    size = (
        int(capture.get(side)) for side in (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH)
    )
    frames = np.empty((len(wanted), *size, 3), np.uint8)
    for frame, number in zip(frames, wanted, strict=True):
        if number and (not position or number - position > _SEEK_BEYOND):
            capture.set(cv2.CAP_PROP_POS_FRAMES, number)
            position = number
        for _ in range(position, number + 1):
            capture.grab()
        position = number + 1
        cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB, frame)
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def _pynvvideocodec(path: str, choose: Choose, device: str) -> torch.Tensor:
    import threading

    import PyNvVideoCodec as nvc

    own = vars(threading.current_thread())  # one decoder a thread, so its NVDEC sessions are reused
    if "decoder" in own:
        own["decoder"].reconfigure_decoder(path)
    else:
        gpu, colours = torch.device(device).index or 0, nvc.OutputColorType.RGBP
        own["decoder"] = nvc.SimpleDecoder(path, gpu, output_color_type=colours)
    frames = own["decoder"].get_batch_frames_by_index(choose(len(own["decoder"])))
    return torch.stack([torch.from_dlpack(frame) for frame in frames])


def reader(name: str) -> Reader:
    """Raises at once if the library is missing."""
    module, function = {
        "torchcodec": ("torchcodec.decoders", _torchcodec),
        "decord": ("decord", _decord),
        "pyav": ("av", _pyav),
        "opencv": ("cv2", _opencv),
        "pynvvideocodec": ("PyNvVideoCodec", _pynvvideocodec),
    }[name]
    import_module(module)
    return function
