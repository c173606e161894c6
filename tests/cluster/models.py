"""The smallest models that Lightning and Hugging Face will train. They note what they are given."""

import json
from pathlib import Path

import lightning
import torch

from tests.cluster import checksum, real

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Noting(lightning.LightningModule):
    def __init__(self, folder=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.folder, self.steps, self.videos, self.validations = folder, [], {}, []

    def training_step(self, batch, number):
        self.steps.append((self.current_epoch, number, checksum(batch)))
        self.videos.setdefault(self.current_epoch, []).append(real([batch]))
        loss = (self.weight * batch.clips).mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += real([batch])

    def on_train_end(self):
        if self.folder:
            Path(self.folder, f"{self.global_rank}.json").write_text(json.dumps(self.videos))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Echo(torch.nn.Module):
    """Its prediction for a clip is the clip's sum."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, pixel_values, labels):
        sums = pixel_values.flatten(1).sum(1)
        self.seen += [sums.tolist()] * self.training
        return {"loss": (self.weight * sums).mean(), "logits": sums}
