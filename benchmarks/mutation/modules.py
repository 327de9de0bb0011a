"""The tabular and recommender models of the mutation benchmark, as plain torch modules.

This file imports only torch, because the peers' Python builds the same modules from it.
"""

import torch
from torch import nn

FEATURES = 16
USERS = 5000
ITEMS = 3000


def roughen(module):
    """Move biases and normalisation layers off their first values of 0 and 1, as training does."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            noise = 0.2 * torch.randn_like(tensor)
            tensor.copy_(noise.exp() if name.endswith("running_var") else tensor + noise)
    return module.eval()


class Tabular(nn.Module):
    """Scores three classes from standardised numeric features."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(FEATURES, 48), nn.BatchNorm1d(48), nn.ReLU())
        self.block = nn.Sequential(
            nn.LayerNorm(48), nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 48)
        )
        self.head = nn.Sequential(nn.Linear(48, 24), nn.LeakyReLU(0.1), nn.Linear(24, 3))

    def forward(self, features):
        hidden = self.stem(features)
        return self.head(hidden + 0.5 * self.block(hidden))


class Recommender(nn.Module):
    """Gives the chance that a user likes an item, from a table of each."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, 16)
        self.items = nn.Embedding(ITEMS, 16)
        self.tower = nn.Sequential(
            nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 1)
        )

    def forward(self, user, item):
        taste = self.users(user)
        traits = self.items(item)
        match = 0.25 * (taste * traits).sum(-1, keepdim=True)
        return torch.sigmoid(match + self.tower(torch.cat([taste, traits], -1)))


def tabular():
    """Return the tabular model, with eight example rows."""
    torch.manual_seed(0)
    return roughen(Tabular()), {"features": torch.randn(8, FEATURES)}


def recommender():
    """Return the recommender, with example rows that show four ids of each table."""
    torch.manual_seed(0)
    examples = {"user": torch.tensor([3, 17, 42, 250]), "item": torch.tensor([5, 8, 120, 31])}
    return roughen(Recommender()), examples
