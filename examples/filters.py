"""The module of module.yaml."""

import torch


class Filters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(2, 8, kernel_size=5)

    def forward(self, signal):
        bands = self.conv(signal).tanh()
        return {"bands": bands, "energy": bands.square().mean(dim=2)}


def make():
    return Filters(), {"signal": torch.randn(6, 2, 100)}
