"""A network of your own, for the command. From this folder:

longtail train log.csv --label click --model own_network:Attention --out run
longtail predict run new.csv --model own_network:Attention --out scores.csv

The command reads the files, places the tables, trains, checkpoints and saves, as it does for a
built-in network. This one lets each row's features attend to each other (Song et al., 2019).
"""

import torch
from torch import nn

from longtail.models import Network


class Attention(Network):
    def __init__(self, schema, design):
        super().__init__(schema, design)
        self.attention = nn.MultiheadAttention(design.dim, num_heads=1, batch_first=True)
        width = len(schema.features) * design.dim + schema.numbers_width
        self.top = nn.Sequential(
            nn.Linear(width, design.hidden[0]),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(design.hidden[0], 1),
        )

    def forward(self, lookups, batch):
        # By default each feature has a table. Override `tables` to share or resize some.
        rows = lookups(batch.ids).pooled.unflatten(1, (-1, self.design.dim))
        mixed = rows + self.attention(rows, rows, rows)[0]
        return self.top(torch.cat([mixed.flatten(1), batch.numbers], dim=1)).squeeze(1)
