"""Teach an image classifier the direction of stripes, with Lightning. It needs `lightning`."""

import argparse

import lightning
import torch
from transformers import AutoModelForImageClassification

from tierd_client.integrations.lightning import TierdCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="microsoft/resnet-50")
parser.add_argument("--memory", default="1200MiB")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--output", default="vision-output")
arguments = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained(
            arguments.model, num_labels=2, ignore_mismatched_sizes=True
        ).train()

    def training_step(self, batch):
        return self.net(pixel_values=batch[0], labels=batch[1]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


stripes = [torch.randn(3, 1, 224).expand(3, 224, 224) for _ in range(64)]
data = [(image.mT if index % 2 else image, index % 2) for index, image in enumerate(stripes)]
trainer = lightning.Trainer(
    devices=1,
    max_steps=arguments.steps,
    log_every_n_steps=1,
    default_root_dir=arguments.output,
    callbacks=[tierd := TierdCallback(memory=arguments.memory)],  # The one line.
)
trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=8))
print(tierd.job.report())
