"""Image and text encoders by name, and the cache of what frozen ones compute.

A name is a timm model ("timm/resnet18.a1_in1k"), a transformers model ("facebook/dinov2-small"),
a folder with either, or "module:function" for a function that returns the user's own module.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.trainers.distributed import collect, on_first_rank, rank, world_size
from dali_pipes.trainers.logs import progress_bar, say
from dali_pipes.trainers.run import load_tensors
from dali_pipes.trainers.step import autocast
from dali_pipes.trainers.video.encoders import build_encoder

CACHE_VERSION = 1
Tokens = dict[str, Tensor]


@dataclass(frozen=True)
class Preprocessing:
    """What an encoder's pictures were like in training. `mean` and `std` are on a 0..1 scale."""

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    zoom: float = 1.0
    """The short side over `size`, before the centre crop: for `presets.evaluation`."""

    def keywords(self) -> dict[str, Any]:
        """A loader's `size`, `mean`, `std` and `interpolation`."""
        return {name: getattr(self, name) for name in ("size", "mean", "std", "interpolation")}


class ImageEncoder(nn.Module):
    """(N, 3, H, W) pictures, made as `preprocessing` says, to (N, D) features.

    Args:
        name: see the module. A user's module may have a `preprocessing` dict of its own.
        size: the pictures' side, in place of the model's.
    """

    def __init__(self, name: str, size: int | None = None) -> None:
        super().__init__()
        self.name, self._from_transformers = name, False
        with _loading(name):
            if _is_function(name):
                self.network = build_encoder(name)
                usual = Preprocessing(**getattr(self.network, "preprocessing", {}))
            elif source := _timm_source(name):
                self.network, usual = _timm_model(source, size)
            else:
                self.network, usual = _transformers_image_model(name)
                self._from_transformers = True
        self.preprocessing = replace(usual, size=size or usual.size)
        self._options = {}
        if self._from_transformers and self.preprocessing.size != usual.size:
            self._options = {"interpolate_pos_encoding": True}

    def forward(self, pictures: Tensor) -> Tensor:
        if not self._from_transformers:
            return self.network(pictures)
        if both := getattr(self.network, "get_image_features", None):  # CLIP and its kind
            return both(pixel_values=pictures, **self._options).pooler_output
        output = self.network(pixel_values=pictures, **self._options)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


class TextEncoder(nn.Module):
    """`encoder(**encoder.tokenize(texts))` is (N, D). Token states are averaged.

    Args:
        name: see the module; or "words", which needs no download. A user's module has a method
            `tokenize(list of str)`, which returns the keywords of its `forward` as tensors.
        max_tokens: longer texts are cut.
    """

    def __init__(self, name: str, max_tokens: int = 64) -> None:
        super().__init__()
        self.name, self.max_tokens, self.tokenizer = name, max_tokens, None
        self.network: Any
        with _loading(name):
            if name == "words":
                self.network = HashedWords(max_tokens)
            elif _is_function(name):
                self.network = build_encoder(name)
            else:
                from transformers import AutoModel, AutoTokenizer

                self.network = AutoModel.from_pretrained(name, dtype=torch.float32)
                self.tokenizer = AutoTokenizer.from_pretrained(name)
                self.max_tokens = min(max_tokens, self.tokenizer.model_max_length)
                if self.tokenizer.pad_token is None:
                    self.tokenizer.pad_token = self.tokenizer.eos_token
                if self.network.config.is_encoder_decoder:
                    self.network = self.network.get_encoder()
        if self.tokenizer is None and not hasattr(self.network, "tokenize"):
            raise ValueError(f"{name} must return a module with a method tokenize(list of str)")

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        """Tensors with one row for each text. Fit to be a loader's `tokenizer`."""
        if self.tokenizer is None:
            return dict(self.network.tokenize(list(texts)))
        # SigLIP reads the last position, so it was trained on, and needs, one length.
        padding = "max_length" if "siglip" in self.network.config.model_type else True
        limits = {"truncation": True, "max_length": self.max_tokens, "return_attention_mask": True}
        tokens = dict(self.tokenizer(list(texts), padding=padding, return_tensors="pt", **limits))
        return {"input_ids": tokens["input_ids"]} if padding == "max_length" else tokens

    def forward(self, **tokens: Tensor) -> Tensor:
        if self.tokenizer is None:
            return self.network(**tokens)
        if both := getattr(self.network, "get_text_features", None):
            return both(**tokens).pooler_output
        states, mask = self.network(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return (states * mask).sum(1) / mask.sum(1).clamp(min=1)


class HashedWords(nn.Module):
    """The mean of a vector for each word, found by its hash. It always starts from the same."""

    def __init__(self, max_tokens: int = 64, width: int = 128, buckets: int = 1 << 14) -> None:
        super().__init__()
        self.max_tokens = max_tokens
        vectors = torch.randn(buckets, width, generator=torch.Generator().manual_seed(0))
        self.bag = nn.EmbeddingBag.from_pretrained(vectors, freeze=False, padding_idx=0)

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        """The key "words": (N, L), padded with 0."""
        rows, buckets = [], self.bag.num_embeddings - 1
        for text in texts:
            words = re.findall(r"\w+", text.casefold())[: self.max_tokens]
            rows.append(torch.tensor([1 + zlib.crc32(w.encode()) % buckets for w in words] or [0]))
        return {"words": nn.utils.rnn.pad_sequence(rows, batch_first=True)}

    def forward(self, words: Tensor) -> Tensor:
        return self.bag(words)


@torch.no_grad()
def encode_texts(
    encoder: TextEncoder,
    texts: Sequence[str],
    device: torch.device,
    precision: str = "auto",
    batch_size: int = 128,
    forward: Callable[..., Tensor] | None = None,
) -> Tensor:
    """(N, D) float32 on the CPU, for N ≥ 1 texts. Ranks share the work, and each gets it all.

    `forward` takes the tokens in place of `encoder`, which then only makes them.
    """
    forward = forward or encoder
    # Texts of one length together waste nothing on padding.
    order = torch.tensor([len(text) for text in texts]).argsort(stable=True)
    own = order[rank() :: world_size()]
    # A rank with no text still needs the width of its empty share.
    batches, parts = (own if len(own) else order[:1]).split(batch_size), []
    with progress_bar() as bar:
        task = bar.add_task("captions", total=len(batches), figures="")
        for rows in batches:
            tokens = encoder.tokenize([texts[row] for row in rows.tolist()])
            with autocast(device, precision):
                parts.append(forward(**{k: v.to(device) for k, v in tokens.items()}).float().cpu())
            bar.advance(task)
    return collect(own, torch.cat(parts)[: len(own)])[1]


def cached(
    key: Mapping[str, Any], compute: Callable[[], Tokens], folder: Path | None = None
) -> Tokens:
    """What `compute` returns, kept on disk under `key`. Under torchrun, all ranks compute.

    Args:
        key: JSON values that say all that the result depends on; see the `*_digest` functions.
        compute: returns CPU tensors by name.
        folder: by default, `features` in the user's cache.
    """
    from dali_pipes.index.videos import cache_folder

    folder = folder or cache_folder() / "features"
    path = folder / f"v{CACHE_VERSION}-{texts_digest([json.dumps(key, sort_keys=True)])}.pt"

    def read() -> Tokens | None:
        with suppress(OSError, DataError):  # absent or damaged: it can be made again
            return load_tensors(path)["tensors"]
        return None

    def write() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                torch.save({"version": CACHE_VERSION, "tensors": tensors}, file)
        except OSError as error:
            say(f"Cannot keep features in {folder} ({error.strerror}); they will be made again.")

    if (tensors := on_first_rank(read)) is None:
        tensors = compute()
        on_first_rank(write)
    return tensors


def weights_digest(module: nn.Module) -> str:
    """Changes with any weight, which a model's name does not."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def files_digest(paths: Iterable[Path]) -> str:
    """Changes with any file's place, size or time. A member of a tar goes by its tar."""

    def describe(path: Path) -> str:
        status = next(p for p in (path, *path.parents) if p.exists()).stat()
        return f"{path}:{status.st_size}:{status.st_mtime_ns}"

    return texts_digest(map(describe, paths))


def texts_digest(texts: Iterable[str]) -> str:
    """Changes with any text, and with their order."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(json.dumps(text).encode())
    return digest.hexdigest()[:32]


def _is_function(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", name))


def _timm_source(name: str) -> str | None:
    """What `timm.create_model` calls the model, or None if it is one of transformers."""
    config = Path(name) / "config.json"
    if config.is_file():
        return f"local-dir:{name}" if "architecture" in json.loads(config.read_text()) else None
    return f"hf-hub:{name}" if name.startswith("timm/") else None if "/" in name else name


def _timm_model(source: str, size: int | None) -> tuple[nn.Module, Preprocessing]:
    import timm

    network: Any = timm.create_model(source, pretrained=True, num_classes=0)
    config = timm.data.resolve_model_data_config(network)
    if size not in (None, config["input_size"][-1]) and hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(size, size))
    interpolation = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
    colours = tuple(config["mean"]), tuple(config["std"])
    zoom = max(1 / config["crop_pct"], 1)
    return network, Preprocessing(config["input_size"][-1], *colours, interpolation, zoom)


def _transformers_image_model(name: str) -> tuple[nn.Module, Preprocessing]:
    from transformers import AutoImageProcessor, AutoModel

    network: Any
    network, loaded = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if any(key.startswith("pooler.") for key in loaded["missing_keys"]):
        network.pooler = None  # A classifier's checkpoint has none, so it would be random.
    config = AutoImageProcessor.from_pretrained(name).to_dict()
    side = config["size"].get("shortest_edge") or config["size"]["height"]
    size = config["crop_size"]["height"] if config.get("do_center_crop") else side
    zoom = 1 / config["crop_pct"] if config.get("crop_pct") and size < 384 else side / size
    colours = (0.0,) * 3, (1.0,) * 3
    if config.get("do_normalize"):
        colours = tuple(config["image_mean"]), tuple(config["image_std"])
    interpolation = "bilinear" if config.get("resample") == 2 else "bicubic"
    return network, Preprocessing(size, *colours, interpolation, max(zoom, 1))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("timm", "transformers"):
            raise
        raise ValueError(
            f"{name} needs {error.name}; in the checkout: pip install '.[train]'"
        ) from None
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"cannot load the encoder {name!r}: {cause}") from error
