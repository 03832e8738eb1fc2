"""An engine's measured run times, and the comparison of two engines by speed."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class EngineTiming:
    """The times of one engine at one precision. Manifests store these fields."""

    engine: str
    precision: str
    device: str
    custom_kernels: bool
    # The fastest host-to-host run at batch size 1 and at the largest batch size. Other load on the
    # host only adds time, so the minimum varies less between exports than the median does.
    milliseconds: dict[int, float]

    @property
    def images_per_second(self) -> float:
        return max(1e3 * batch_size / time for batch_size, time in self.milliseconds.items())

    def compute_saving(self, baseline: "EngineTiming") -> float:
        """Returns the fraction of `baseline`'s time that this engine saves, which may be negative.

        Latency at batch size 1 and time per image in the largest batch have equal weight.
        """
        return 1 - self._compute_mean_time() / baseline._compute_mean_time()

    def _compute_mean_time(self) -> float:
        max_batch = max(self.milliseconds)
        return math.sqrt(self.milliseconds[1] * self.milliseconds[max_batch] / max_batch)

    def __str__(self) -> str:
        kernels = " with custom kernels" * self.custom_kernels
        times = (f"{time:,.2f} ms at batch {size}" for size, time in self.milliseconds.items())
        return f"{self.engine} {self.precision}{kernels} on {self.device}: {', '.join(times)}"
