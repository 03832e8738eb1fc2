import torch
from torch import nn
from torch.nn import functional as F

import meanflow_serve


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 32)
        self.stem, self.norm = nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32)
        self.conv, self.head = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 3, 1)

    def forward(self, z, r, t, class_id):
        h = self.stem(z) + (self.embedding(class_id) * (t - r)[:, None])[:, :, None, None]
        return z - self.head(h + self.conv(F.silu(self.norm(h)))).tanh()


def generator():
    u = Net()
    for weight in u.parameters():  # integers over a power of two are exact on every CPU
        values = torch.arange(weight.numel()) ** 2 % 251 - 125
        weight.data = values.view(weight.shape) / 1024
    return meanflow_serve.wrap(u, noise_shape=(3, 8, 12), class_names=["cat", "dog", "bird"])
