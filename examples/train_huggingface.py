"""Hugging Face's Trainer, with a small VideoMAE classifier and one folder for each class.

python examples/train_huggingface.py TRAINING_VIDEOS VALIDATION_VIDEOS
"""

import sys

from transformers import (
    EvalPrediction,
    TrainingArguments,
    VideoMAEConfig,
    VideoMAEForVideoClassification,
)

from dali_pipes import VideoPairLoader, presets
from dali_pipes.adapters.huggingface import Trainer


def accuracy(found: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


shape = {"batch_size": 4, "frames": 8, "size": 32}
training = VideoPairLoader(sys.argv[1], **shape, **presets.kinetics())
validation = VideoPairLoader(sys.argv[2], **shape, **presets.evaluation(clips=1))
config = VideoMAEConfig(
    num_labels=len(training.classes),
    num_frames=8,
    image_size=32,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=1,
)
trainer = Trainer(
    VideoMAEForVideoClassification(config),
    TrainingArguments("runs/huggingface", num_train_epochs=2, report_to="none"),
    train_dataset=training,
    eval_dataset=validation,
    compute_metrics=accuracy,
)
trainer.train()
print(trainer.evaluate())
