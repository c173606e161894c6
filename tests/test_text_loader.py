"""`VideoTextLoader`."""

import json
import threading

import pytest
import torch

from dali_pipes import DataError, Record, TileNoise, VideoTextLoader, View
from tests import reference

SMALL = {"frames": 4, "size": 24, "drop_last": False}


@pytest.fixture
def records(scenes):
    """Video n has n % 4 captions, so three have none."""
    return [
        Record(path, n, [f"{path.stem} {k}" for k in range(n % 4)])
        for n, path in enumerate(sorted(scenes.glob("*/*")))
    ]


def load(source, batch_size=4, **settings):
    with pytest.warns(UserWarning, match="it has no caption"):
        return VideoTextLoader(source, batch_size, **SMALL | settings)


@pytest.mark.parametrize("mode", ["random", "first", "each"])
def test_captions_belong_to_their_clips(records, device, mode):
    views = [View("clip", speed="spread"), View("noisy", noise=TileNoise())]
    loader = load(records, captions=mode, views=views, augment=None, size=48, device=device)
    everything = [caption for record in records for caption in record.caption]
    assert len(loader.paths) == 7 and loader.pair_count == 13 and len(loader.skipped) == 3
    assert [[everything[n] for n in ids] for ids in loader.pair_ids] == [
        *map(list, loader.captions)
    ]
    pairs = []
    for batch in loader:
        assert reference.worst_view_error(loader, batch) < reference.PYAV_MEAN
        assert (batch.donor_video != batch.video[:, None]).all()
        assert batch.caption == [everything[n] for n in batch.pair]
        assert [text.split()[0] for text in batch.caption] == [
            loader.paths[n].stem for n in batch.video
        ]
        assert torch.equal(batch.label.cpu(), loader.labels[batch.video.cpu()])
        pairs += batch.pair.tolist()
    if mode == "random":
        assert len(pairs) == 7
        assert {n for _ in range(12) for batch in loader for n in batch.pair.tolist()} == {
            *range(13)
        }
    else:
        assert sorted(pairs) == (
            list(range(13)) if mode == "each" else [ids[0] for ids in loader.pair_ids]
        )


def test_pair_ids_hold_when_a_file_is_missing(records, tmp_path):
    whole = load(records)
    records[1] = Record(tmp_path / "gone.mp4", 1, records[1].caption)
    assert load(records).pair_ids == whole.pair_ids[1:]


def test_the_tokenizer_runs_ahead_of_the_step(records, device):
    threads = set()

    def tokenizer(texts):
        threads.add(threading.current_thread())
        return {"input_ids": torch.tensor([list(text.encode()) for text in texts])}

    for batch in load(records, tokenizer=tokenizer, device=device):
        ids = batch.tokens["input_ids"]
        assert ids.device.type == device
        assert [bytes(row).decode() for row in ids.tolist()] == batch.caption
    assert threading.main_thread() not in threads
    assert batch.to("meta", torch.float16).tokens["input_ids"].is_meta


def test_resuming_gives_the_same_captions(records):
    first, second = load(records, 2), load(records, 2)
    batches = iter(first)
    next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    assert [each.caption for each in batches] == [each.caption for each in second]
    with pytest.raises(DataError, match="captions is 'each' here but 'random'"):
        load(records, captions="each").load_state_dict(state)


def test_a_source_without_captions(scenes):
    with pytest.raises(DataError, match="captions=None"):
        VideoTextLoader(scenes, 2)
    batch = next(iter(VideoTextLoader(scenes, 2, captions=None, **SMALL)))
    assert batch.pair.tolist() == [-1, -1] and batch["clip"].shape == (2, 3, 4, 24, 24)
