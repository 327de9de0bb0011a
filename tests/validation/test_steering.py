"""A large model's rows are steered in groups, and reach what they would all together."""

import numpy as np
import pytest
import torch

from tritonproof.references import steering
from tritonproof.runners.torch_runner import TorchRunner


def network(shares_a_layer):
    torch.manual_seed(0)
    first = torch.nn.Tanh()
    second = first if shares_a_layer else torch.nn.Tanh()
    return torch.nn.Sequential(torch.nn.Linear(4, 8), first, torch.nn.Linear(8, 32), second)


@pytest.mark.parametrize("shares_a_layer", [False, True])
def test_groups_that_stop_early_give_the_rows_of_whole_passes(monkeypatch, shares_a_layer):
    monkeypatch.setattr(steering, "_BUDGET", 40_000)

    def steered(most_rows):
        monkeypatch.setattr(steering, "_MAX_ROWS", most_rows)
        monkeypatch.setattr(steering, "_FEWEST_ROWS", 50)
        random = np.random.default_rng(0)
        runner = TorchRunner(lambda: network(shares_a_layer), None, "fp32", "cpu")
        bounds = {"input": (np.zeros(4), np.ones(4))}

        def draw(rows):
            return {"input": random.random((rows, 4), np.float32)}

        return steering.steered_rows(runner, draw, bounds, (), random)["input"]

    np.testing.assert_allclose(steered(most_rows=128), steered(most_rows=50), atol=1e-6)
