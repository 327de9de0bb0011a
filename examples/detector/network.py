"""A detector of red, green and blue patches. Its weights are set, so it needs no training."""

import torch

SIDE = 128
STRIDE = 8
# Each cell looks this far around itself.
REACH = 24


class Detector(torch.nn.Module):
    """Gives [batch, candidate, 6]: each box's centre and size, its score, and its class."""

    def __init__(self):
        super().__init__()
        steps = torch.arange(2 * REACH) - REACH + 0.5
        y, x = torch.meshgrid(steps, steps, indexing="ij")
        # A colour's amount, mean place and spread around a cell give the box that holds it.
        moments = torch.stack([torch.ones_like(x), x, y, x**2, y**2])
        self.register_buffer("kernels", moments[:, None] / (2 * REACH) ** 2)
        cells = torch.arange(STRIDE / 2, SIDE, STRIDE)
        self.register_buffer("cells", torch.cartesian_prod(cells, cells).flip(1))
        self.register_buffer("classes", torch.arange(3.0).repeat_interleave(len(cells) ** 2))

    def forward(self, pixels):
        colour = (pixels - 0.45).relu().reshape(-1, 1, SIDE, SIDE)
        around = torch.nn.functional.conv2d(colour, self.kernels, None, STRIDE, REACH - STRIDE // 2)
        around = around.flatten(2).transpose(1, 2)
        means = around[..., 1:] / (around[..., :1] + 1e-4)
        offsets = means[..., :2]
        sizes = (12 * (means[..., 2:] - offsets**2).relu() + 1).sqrt()
        strength = torch.nn.functional.avg_pool2d(colour, STRIDE).flatten(1)
        scores = torch.sigmoid(12 * strength - 3 - (offsets**2).sum(2) / 30)
        boxes = torch.cat([self.cells + offsets, sizes, scores[..., None]], 2)
        boxes = boxes.reshape(-1, len(self.classes), 5)
        return torch.cat([boxes, self.classes[:, None] + 0 * boxes[..., :1]], 2)
