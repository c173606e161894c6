"""Run by torchrun: `worker.py FOLDER CHECK...`. Each rank writes what each check gave or raised.

Starting ranks is slow, so one launch runs many checks. The first starts the process group.
"""

import json
import os
import shutil
import sys
import time
import warnings
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler

from dali_pipes import DataError, presets
from dali_pipes.index import build
from dali_pipes.loaders import startup
from tests.cluster import real, tiny_loader

FOLDER = Path(sys.argv[1])
CLIPS = FOLDER / "clips"
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def whole(source=CLIPS, **settings):
    return tiny_loader(source, drop_last=False, **settings)


def train(loader, epochs=1, after_first_step=lambda: None):
    """The videos of each step of each epoch. A rank that took another number would hang."""
    seen = []
    for _ in range(epochs):
        seen.append([])
        for batch in loader:
            sizes = torch.tensor([len(batch)])
            dist.all_reduce(sizes)
            assert sizes == SIZE * len(batch)
            seen[-1].append(real([batch]))
            if len(seen) == len(seen[0]) == 1:
                after_first_step()
        assert len(seen[-1]) <= len(loader)
    return seen


def own_copy(name):
    folder = FOLDER / f"{name}{SIZE}"
    if not RANK:
        shutil.copytree(CLIPS, folder)
    dist.barrier()
    return folder


def soon_alone():
    startup.GRACE_SECONDS, startup.PATIENCE_SECONDS = 0.2, 0.2


# Trainers


def made_before_lightning():
    from lightning import Trainer

    from tests.cluster.models import QUIET, Noting

    loader, model = whole(seed=1), Noting()
    validation = tiny_loader(CLIPS, 4, **presets.evaluation(1))
    trainer = Trainer(
        max_epochs=2, devices=SIZE, strategy="ddp", enable_checkpointing=False, **QUIET
    )
    trainer.fit(model, loader, validation)
    return [*model.videos.values(), [model.validations[-1]]]


def made_before_accelerate():
    from accelerate import Accelerator

    loader = whole(seed=1)
    return train(Accelerator(cpu=True).prepare(loader), 2)


def fabric():
    from lightning import Fabric

    from dali_pipes.adapters import for_fabric

    fabric = Fabric(accelerator="cpu", devices=SIZE, strategy="ddp")
    fabric.launch()
    return train(fabric.setup_dataloaders(for_fabric(whole(seed=2))), 2)


def hugging_face():
    from transformers import TrainingArguments

    from dali_pipes.adapters.huggingface import Trainer
    from tests.cluster.models import Echo

    steps = []

    def to_inputs(batch):
        steps.append(real([batch]))
        return {"pixel_values": batch.clips, "labels": batch.video}

    loader, quiet = whole(seed=3), {"report_to": "none", "disable_tqdm": True}
    settings = TrainingArguments(FOLDER / "runs", num_train_epochs=2, use_cpu=True, **quiet)
    trainer = Trainer(Echo(), settings, train_dataset=loader, to_inputs=to_inputs)
    trainer.train()
    epochs = [steps[: len(loader)], steps[len(loader) :]]
    return [*epochs, [trainer.predict(loader).label_ids[RANK::SIZE].tolist()]]


# Sharding


def breaking(name="breaking", peek=False, **settings):
    folder = own_copy(name)
    loader = whole(folder, prefetch=1, **settings)
    victim = real(whole(folder, rank=0, world_size=1, **settings))[-3]
    if peek and RANK == SIZE - 1:
        next(iter(loader))

    def damage():
        if not RANK:
            loader.paths[victim].write_bytes(b"damaged")
        dist.barrier()

    return {"victim": victim, "epochs": train(loader, 2, damage)}


def breaking_after_a_peek():
    return breaking("peek", peek=True)


def breaking_with_separate_caches():
    return breaking("separate", index=FOLDER / f"cache{SIZE}{RANK}")


def grouped():
    return train(whole(group_by=lambda path: int(path.stem) % 2), 2)


def random_sampler():
    torch.manual_seed(RANK)
    return train(whole(sampler=RandomSampler(range(23))), 2)


def distributed_sampler():
    return train(whole(sampler=DistributedSampler(range(23))), 2)


def stop_early():
    loader = whole(seed=4)
    seen = real(islice(loader, 2))
    (FOLDER / f"state{RANK}.json").write_text(json.dumps(loader.state_dict()))
    return seen


def go_on():
    loader = whole(seed=4, threads=None)
    loader.load_state_dict(json.loads((FOLDER / "state1.json").read_text()))
    return {"steps": train(loader)[0], "threads": loader.stats().threads}


# Starting


def indexing(name="indexing", index=None):
    folder, scanned, scan = own_copy(name), [], build.record_of

    def slowly(key, location, *arguments, **options):
        scanned.append(Path(location.path).name)
        time.sleep(0.02)
        return scan(key, location, *arguments, **options)

    build.record_of = slowly
    try:
        return {"epochs": train(whole(folder, index=index, seed=len(name))), "scanned": scanned}
    finally:
        build.record_of = scan


def indexing_on_two_nodes():
    return indexing("two_nodes", FOLDER / f"node{SIZE}{RANK // 2}")


def damage_that_one_cache_knows_of():
    folder, index = own_copy("known"), FOLDER / f"known{SIZE}{RANK}"
    if RANK:
        whole(folder, index=index, rank=0, world_size=1)
    dist.barrier()
    if not RANK:
        (folder / "b/022.mp4").write_bytes(b"damaged")
    dist.barrier()
    return train(whole(folder, index=index, seed=5))


def main_process_first():
    from accelerate import PartialState

    folder = own_copy("first")
    soon_alone()
    with PartialState(cpu=True).main_process_first():
        loaders = [whole(folder, seed=seed) for seed in (6, 7)]
        next(iter(loaders[0]))
    startup.GRACE_SECONDS = 5
    return train(loaders[0]) + train(loaders[1])


def after_loaders_on_one_rank():
    if not RANK:
        soon_alone()
        whole(seed=20), whole(seed=21)
        assert len(real(whole(seed=22, rank=0, world_size=1))) == 23
    dist.barrier()
    startup.GRACE_SECONDS = 1000  # nothing is left that they would wait for in vain
    return train(whole(seed=21)) + train(whole(seed=23))


def made_twice_on_one_rank():
    startup.GRACE_SECONDS = 0.5
    loaders = [whole(seed=25) for _ in range(1 if RANK else 2)]
    return train(loaders[-1], 2)


def epoch_on_one_rank():
    soon_alone()
    return real(whole(seed=24)) if RANK == 1 else None


def other_seed():
    whole(seed=30 + RANK)


def other_the_second_time():
    """Rank 0 repeats a loader on which all have agreed."""
    for seed in (50, 50, 50 + RANK):
        whole(seed=seed)


def other_batch_size():
    whole(batch_size=3 if RANK == SIZE - 1 else 4, rank=RANK, world_size=SIZE)


def other_files():
    whole(sorted(CLIPS.glob("*/*"))[: 20 if RANK else 21])


def other_weights():
    whole(seed=40, weights=[1 + RANK] + [1] * 22)


def other_sampler():
    whole(sampler=[0, 1, 2, 3 + RANK])


def other_damage():
    folder = shutil.copytree(CLIPS, FOLDER / f"local{SIZE}{RANK}")
    if RANK == 1:
        (folder / "a/003.mp4").write_bytes(b"damaged")
    whole(folder, seed=41)


def missing_folder():
    whole(FOLDER / "unmounted" if RANK == 1 else CLIPS, seed=42)


def other_and_late():
    """The ranks' constructors never overlap."""
    soon_alone()
    for turn in range(SIZE):
        if turn == RANK:
            loader = whole(seed=43, frames=3 if RANK else 2)
        dist.barrier()
    startup.GRACE_SECONDS = 5
    train(loader)


def main():
    warnings.simplefilter("ignore")
    found = {}
    for name in sys.argv[2:]:
        startup.GRACE_SECONDS, startup.PATIENCE_SECONDS = 20, 20  # the machine may be busy
        try:
            found[name] = globals()[name]()
        except DataError as error:
            found[name] = str(error)
        dist.barrier()
    (FOLDER / f"found{SIZE}{RANK}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
