"""The real trainers, in one process. test_cluster.py runs them on several."""

import os
import pickle
from itertools import islice

import pytest
import torch
from torch.utils.data import DistributedSampler

from dali_pipes import DataError, View, presets
from dali_pipes.adapters import for_fabric, for_lightly, for_slowfast
from tests.cluster import OFFLINE, checksum, real, tiny_loader, write_clips

os.environ.update(OFFLINE)
COUNT = 11
ONE_VIEW = {"views": [View("clip")]}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), COUNT)


@pytest.fixture(scope="module")
def unbroken(clips):
    """(epoch, step, checksum) for three epochs of four batches."""
    loader = tiny_loader(clips, 3, drop_last=False)
    return [(epoch, step, checksum(b)) for epoch in range(3) for step, b in enumerate(loader)]


def training_loader(clips):
    return tiny_loader(clips, 3, drop_last=False)


def test_a_batch_moves_unpacks_and_comes_in_any_layout(clips):
    batch = next(iter(tiny_loader(clips, size=(4, 6))))
    half = batch.to("cpu", torch.bfloat16, non_blocking=True)
    assert torch.equal(half.clips, batch.clips.bfloat16())
    assert (half.video.dtype, half.noise_weight.dtype) == (torch.int64, torch.float32)
    assert {tensor.device.type for tensor in batch.to("meta").tensors().values()} == {"meta"}
    _, positive, _, _ = batch
    assert torch.equal(positive, batch["positive"])
    assert "anchor" in batch and "labels" not in batch
    for layout, axes in [("TCHW", (0, 1, 3, 2, 4, 5)), ("THWC", (0, 1, 3, 4, 5, 2))]:
        other = next(iter(tiny_loader(clips, size=(4, 6), layout=layout))).clips
        assert other.is_contiguous()
        torch.testing.assert_close(other, batch.clips.permute(axes))


# Lightning


def fit(clips, folder, *, validate=False, resume=None, saving=None, **settings):
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.cluster.models import QUIET, Noting

    model = Noting()
    callbacks = (
        [] if saving is None else [ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)]
    )
    trainer = Trainer(
        max_epochs=3, callbacks=callbacks, enable_checkpointing=bool(callbacks), **QUIET, **settings
    )
    validation = tiny_loader(clips, 4, **presets.evaluation(1)) if validate else None
    trainer.fit(model, training_loader(clips), validation, ckpt_path=resume)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("saving", "settings", "steps"),
    [
        ({"every_n_train_steps": 1}, {}, [2, 4, 5, 8]),
        ({"every_n_train_steps": 1}, {"validate": True}, [3, 4, 6]),
        ({}, {}, [4, 8]),
        ({}, {"validate": True}, [4, 8]),
        (
            {"save_on_train_epoch_end": False},
            {"validate": True, "val_check_interval": 2},
            [2, 4, 6],
        ),
    ],
    ids=["steps", "steps and validation", "epochs", "epochs and validation", "at validation"],
)
def test_lightning_resumes_at_the_right_batch(clips, unbroken, tmp_path, saving, settings, steps):
    pytest.importorskip("lightning")
    model = fit(clips, tmp_path, saving=saving, **settings)
    assert model.steps == unbroken
    assert all(
        seen == list(range(COUNT)) for seen in model.validations[1:]
    )  # after the sanity check
    for step in steps:
        model = fit(clips, tmp_path, resume=tmp_path / f"step={step}.ckpt", **settings)
        assert model.steps == unbroken[step:], f"from step {step}"


@pytest.mark.filterwarnings("ignore")
def test_lightning_moves_on_from_epochs_that_it_cuts_short(clips, unbroken, tmp_path):
    pytest.importorskip("lightning")
    expected = [each for each in unbroken if each[1] < 2]
    assert fit(clips, tmp_path, saving={}, limit_train_batches=2).steps == expected
    model = fit(clips, tmp_path, resume=tmp_path / "step=2.ckpt", limit_train_batches=2)
    assert model.steps == expected[2:]


# Fabric and Accelerate


def test_fabric_saves_and_resumes_in_a_later_epoch(clips, unbroken, tmp_path):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    first, second = (fabric.setup_dataloaders(for_fabric(training_loader(clips))) for _ in range(2))
    seen = [*first, *islice(first, 1)]
    fabric.save(tmp_path / "run.ckpt", {"loader": first})
    fabric.load(tmp_path / "run.ckpt", {"loader": second})
    assert len(second) == 4
    assert list(map(checksum, [*seen, *second, *second])) == [each[2] for each in unbroken]


def test_accelerate_saves_and_resumes(clips, unbroken, tmp_path):
    accelerate, seen = pytest.importorskip("accelerate"), []
    for resuming in (False, True):
        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(training_loader(clips))
        accelerator.register_for_checkpointing(loader)
        if resuming:
            accelerator.load_state(tmp_path)
        seen += [*loader, *islice(loader, 4 if resuming else 2)]
        accelerator.save_state(tmp_path)
    assert list(map(checksum, seen)) == [each[2] for each in unbroken]
    with pytest.raises(TypeError, match="shard it twice"):
        list(accelerator.prepare(for_fabric(loader)))


# Hugging Face


def hugging_face(loader, folder, evaluation=None, options=None, **arguments):
    transformers = pytest.importorskip("transformers")
    from dali_pipes.adapters.huggingface import Trainer
    from tests.cluster.models import Echo

    settings = transformers.TrainingArguments(
        folder, num_train_epochs=3, use_cpu=True, report_to="none", disable_tqdm=True, **arguments
    )
    return Trainer(Echo(), settings, train_dataset=loader, eval_dataset=evaluation, **options or {})


def sums(batch):
    return batch.clips.transpose(2, 3).flatten(1).sum(1).tolist()


@pytest.mark.parametrize(("together", "steps"), [(1, {2: 2, 4: 4, 7: 7}), (3, {1: 3, 2: 4, 3: 7})])
def test_hugging_face_resumes_from_its_own_checkpoints(clips, tmp_path, together, steps):
    def trainer(**settings):
        loader = tiny_loader(clips, 3, drop_last=False, **ONE_VIEW, **settings)
        return hugging_face(loader, tmp_path, save_steps=1, gradient_accumulation_steps=together)

    loader = tiny_loader(clips, 3, drop_last=False, **ONE_VIEW)
    expected = [sums(batch) for _ in range(3) for batch in loader]
    for step, batches in ({0: 0} | steps).items():
        run = trainer()
        run.train(str(tmp_path / f"checkpoint-{step}") if step else None)
        assert run.model.seen == expected[batches:]
        assert run.train_dataset.stats().batches == 12 - batches
    with pytest.raises(DataError, match="seed is 1 here"):
        trainer(seed=1).train(str(tmp_path / "checkpoint-1"))


def test_hugging_face_leaves_filler_out_of_evaluation(tmp_path):
    folder = write_clips(tmp_path / "clips", 7)
    loader = tiny_loader(folder, 3, **presets.evaluation(1))
    expected = [
        each for batch in tiny_loader(folder, 3, **presets.evaluation(1)) for each in sums(batch)
    ]
    loader.paths[1].write_bytes(b"damaged")
    options = {"compute_metrics": lambda found: {"count": len(found.label_ids)}}
    trainer = hugging_face(None, tmp_path, {"one": loader}, options)
    with pytest.warns(UserWarning, match="cannot be used"):
        assert trainer.evaluate()["eval_one_count"] == 6
    found = trainer.predict(loader)
    assert found.predictions.tolist() == expected[:1] + expected[2:]
    assert found.label_ids.tolist() == [0, 0, 1, 1, 1, 1]


def test_hugging_face_takes_several_views_through_to_inputs(clips, tmp_path):
    with pytest.raises(ValueError, match="to_inputs"):
        hugging_face(tiny_loader(clips), tmp_path).train()
    options = {"to_inputs": lambda batch: {"pixel_values": batch.clips, "labels": batch.video}}
    trainer = hugging_face(tiny_loader(clips, 8), tmp_path, options=options, save_strategy="no")
    trainer.train()
    assert (
        trainer.model.seen[0] == next(iter(tiny_loader(clips, 8))).clips.flatten(1).sum(1).tolist()
    )


# Lightly and SlowFast


def test_lightly_gets_views_labels_and_names(clips):
    loader = pickle.loads(pickle.dumps(for_lightly(tiny_loader(clips, views=presets.TWO_VIEWS))))
    plain = tiny_loader(clips, views=presets.TWO_VIEWS)
    assert (len(loader), len(loader.dataset), loader.classes) == (5, COUNT, ["a", "b"])
    for (views, labels, names), batch in zip(loader, plain, strict=True):
        assert isinstance(views, list) and torch.equal(torch.stack(views, 1), batch.clips)
        assert [clips / name for name in names] == [plain.paths[each] for each in real([batch])]
        assert labels.tolist() == ["ab".index(name[0]) for name in names]
    assert next(iter(for_lightly(tiny_loader(plain.paths[:3]))))[1].tolist() == [0, 0]


@pytest.mark.parametrize("layout", ["CTHW", "THWC"])
def test_slowfast_gets_its_pathways(clips, layout):
    settings = {"frames": 8, "strides": 1, **ONE_VIEW}
    loader = for_slowfast(tiny_loader(clips, layout=layout, **settings), alpha=4)
    plain = tiny_loader(clips, **settings)
    assert loader._dataset_kind == torch.utils.data.DataLoader([0])._dataset_kind
    assert isinstance(loader.sampler, DistributedSampler) and loader.batch_sampler is None
    loader.sampler.set_epoch(3)
    plain.set_epoch(3)
    for ((slow, fast), labels, index, time, meta), batch in zip(loader, plain, strict=True):
        torch.testing.assert_close(fast, batch["clip"])
        assert torch.equal(slow, fast[:, :, [0, 7]])
        assert torch.equal(labels, batch.label) and torch.equal(index, batch.video)
        assert (time[..., 1] - time[..., 0] == 7).all() and not meta["filler"].any()
    with pytest.raises(ValueError, match="alpha must be a whole number from 1 to 8; got 9"):
        for_slowfast(plain, alpha=9)


def test_slowfast_gets_several_views_nested_or_as_rows(clips):
    loader = tiny_loader(clips, COUNT, **presets.evaluation(3))
    (batch,), (nested,) = loader, for_slowfast(loader)
    assert torch.equal(torch.stack([view for (view,) in nested[0]], 1), batch.clips)
    flat = for_slowfast(loader, views_as_rows=True)
    (((rows,), labels, index, _, _),) = flat
    assert index.tolist() == list(range(flat.dataset.num_videos)) == list(range(3 * COUNT))
    assert torch.equal(rows, batch.clips[index // 3, index % 3])
    assert torch.equal(labels, batch.label[index // 3])
