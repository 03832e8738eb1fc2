"""The network interface that the generator, the trainer and the exporter use."""

from torch import Tensor, nn

from meanflow_serve.protocol.spec import Guidance

MIN_T = 0.05  # keeps (z - x) / t bounded as t nears 0


def x_prediction_to_velocity(x: Tensor, z: Tensor, t: Tensor) -> Tensor:
    """Computes u for a network whose last layer predicts the image x."""
    return (z - x) / t.clamp(min=MIN_T).view(-1, 1, 1, 1)


class Network(nn.Module):
    """u(z, r, t | class), in two steps so that an export can precompute the conditioning."""

    shape: tuple[int, int, int]  # the (C, H, W) of one z
    num_classes: int  # as a class_id, this value is the null class
    guidance: Guidance | None = None  # set only if the network takes its guidance as an input

    @property
    def structure(self) -> str:
        """Extra fingerprint input, for a network that its Spec and weights do not determine."""
        return ""

    def condition(self, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        """Computes the terms that are independent of z. Inputs are [N]; the result is [N, ...]."""
        raise NotImplementedError

    def velocity(self, z: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        """Computes u, which has the shape of z. `t` is [N], or [1] when all rows share it."""
        raise NotImplementedError

    def forward(self, z: Tensor, r: Tensor, t: Tensor, class_id: Tensor) -> Tensor:
        return self.velocity(z, t, self.condition(r, t, class_id))
