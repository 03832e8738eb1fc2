"""User-defined networks for `wrap`, with coding patterns that could break a rewrite."""

import torch
from torch import nn
from torch.nn import functional as F

import meanflow_serve


class WeightNormalizedConv2d(nn.Conv2d):
    """A subclass that computes its weight, so treating it as a plain Conv2d would be wrong."""

    def forward(self, x):
        return F.conv2d(x, F.normalize(self.weight.flatten(1)).view_as(self.weight), padding=1)


class EdgeCaseNetwork(nn.Module):
    def __init__(self, channels=3, num_classes=4, width=64):
        super().__init__()
        self.labels = nn.Embedding(num_classes, width)
        self.time = nn.Sequential(nn.Linear(16, width), nn.SiLU(inplace=True), nn.Dropout(0.5))
        self.stem, self.batch_norm = nn.Conv2d(channels, width, 3, 1, 1), nn.BatchNorm2d(width)
        self.norm, self.bare_norm = nn.GroupNorm(8, width), nn.GroupNorm(8, width, affine=False)
        self.conv = WeightNormalizedConv2d(width, width, 3)
        self.down = nn.Conv2d(width, width, 3, 2, 1)
        self.attention = nn.MultiheadAttention(width, 2, dropout=0.1, batch_first=True)
        self.mix, self.head = nn.Linear(width, width), nn.Conv2d(width, channels, 3, padding="same")
        self.gain = torch.linspace(0.5, 1, width)  # neither a parameter nor a buffer

    @torch.no_grad()
    def forward(self, x, start, end, y=None):
        x *= 0.5
        angles = torch.stack([start, end], 1)[..., None] * torch.arange(8, device=x.device)
        c = self.time(angles.sin().view(len(x), -1).to(self.mix.weight.dtype)) + self.labels(y)
        h = self.batch_norm(self.stem(input=x)) + c[..., None, None]
        for _ in range(2):
            h = h + self.conv(F.silu(self.norm(h)))
        downsampled = self.down(self.bare_norm(h))
        tokens = downsampled.flatten(2).mT
        tokens = tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0]
        h += F.interpolate(tokens.mT.reshape(downsampled.shape), scale_factor=2.0)
        h = F.linear(h.permute(0, 2, 3, 1), self.mix.weight) * self.gain
        return 2 * x - self.head(h.permute(0, 3, 1, 2)).tanh()


def make_edge_case_network(**sizes):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return EdgeCaseNetwork(**sizes)


class SingleBlockNetwork(nn.Module):
    """Has one convolution for the custom GPU kernels, to keep the Triton interpreter fast."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 3, 1)
        self.norm, self.conv = nn.GroupNorm(2, 32), nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, z, r, t, class_id):
        h = self.stem(z)
        return z - self.head(h + self.conv(F.silu(self.norm(h)))).tanh()


def wrap_single_block_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return meanflow_serve.wrap(SingleBlockNetwork(), noise_shape=(3, 4, 4))
