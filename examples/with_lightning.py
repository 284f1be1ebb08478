"""Converts a LightningModule, clips its gradients, and resumes it from Lightning's checkpoint.

pip install lightning
python examples/with_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import longtail as lt


class Ratings(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(100, 16), nn.Embedding(50, 16)
        self.top = nn.Linear(32, 1)
        self.embeddings = lt.convert(self, lt.rules.Adagrad(lr=0.3))

    def forward(self, users, items):
        return self.top(torch.cat([self.users(users), self.items(items)], dim=1))[:, 0]

    def training_step(self, batch):
        users, items, ratings = batch
        return (self(users, items) - ratings).square().mean()

    def configure_optimizers(self):
        dense = torch.optim.Adam(self.parameters(), lr=0.01)
        return lt.optim.combine(dense, self.embeddings.optimizer)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        # Lightning's own clipping cannot see the tables' gradients.
        lt.clip_grad_norm_(self, gradient_clip_val)


torch.manual_seed(0)
users, items = torch.randint(100, (2000,)), torch.randint(50, (2000,))
ratings = (users % 3 + items % 2).float()
batches = DataLoader(TensorDataset(users, items, ratings), batch_size=100)
settings = {"accelerator": "cpu", "gradient_clip_val": 1.0, "logger": False}

first = lightning.Trainer(max_epochs=2, enable_checkpointing=False, **settings)
first.fit(Ratings(), batches)
first.save_checkpoint("runs/lightning.ckpt")

model = Ratings()
second = lightning.Trainer(max_epochs=4, enable_checkpointing=False, **settings)
second.fit(model, batches, ckpt_path="runs/lightning.ckpt")
print(f"mean error: {(model(users, items) - ratings).abs().mean():.3f}")
