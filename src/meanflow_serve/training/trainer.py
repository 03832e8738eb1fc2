"""The network, its EMA, the optimizers, and the training step."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.errors import MeanFlowError
from meanflow_serve.model.networks.dit import DiT
from meanflow_serve.system import host
from meanflow_serve.system.devices import has_bfloat16
from meanflow_serve.training.config import TrainingConfig
from meanflow_serve.training.distributed import DistributedContext
from meanflow_serve.training.muon import Muon
from meanflow_serve.training.objective import (
    NoiseAndTimesteps,
    compute_adaptive_loss,
    compute_squared_error,
)

WARMUP_STEPS = 50
EMA_DECAY = 0.9999
# The default learning rate is this divided by the width: the paper's 1e-4 for Adam at size L.
LEARNING_RATE_TIMES_WIDTH = {"muon": 0.5, "adam": 0.1}
FINE_TUNING_FACTOR = 0.2  # multiplies the default learning rate
# The memory that a block saves for the backward pass, per token feature and per attention score.
ACTIVATION_BYTES_PER_FEATURE, ACTIVATION_BYTES_PER_SCORE = 64, 8
# The weight, gradient, EMA and two moments are float32, and autocast's copy is bfloat16.
BYTES_PER_PARAMETER = 5 * 4 + 2
MAX_MATH_ATTENTION_TOKENS = 128  # on a CPU, SDPA's math backend is the fastest up to this length


@dataclass(frozen=True)
class StepMetrics:
    """The metrics of one step. The field names are keys in log.jsonl.

    The errors are unweighted mean squared errors, because the weighted loss stays near 1.
    """

    error: float
    error_r_equals_t: float
    error_r_below_t: float
    gradient_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.error + self.gradient_norm)


def estimate_accumulation_steps(
    model_config: ModelConfig, batch_size: int, distributed: DistributedContext
) -> int:
    """Returns the number of micro-batches that a rank needs to fit its rows in memory.

    Activations may use half of the memory left by the parameters, or a quarter on a CPU.
    """
    architecture = model_config.architecture
    feature_bytes = ACTIVATION_BYTES_PER_FEATURE * architecture.width
    score_bytes = ACTIVATION_BYTES_PER_SCORE * architecture.heads * architecture.token_count
    row_bytes = architecture.depth * architecture.token_count * (feature_bytes + score_bytes)
    with torch.device("meta"):
        parameters = DiT(architecture, len(model_config.class_names)).parameters()
    parameter_bytes = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in parameters)
    if distributed.device.startswith("cuda"):
        memory_bytes, divisor = torch.cuda.get_device_properties(distributed.device).total_memory, 2
    else:
        memory_bytes, divisor = host.get_memory_limit() // distributed.local_world_size, 4
    if (min_bytes := parameter_bytes + row_bytes) > memory_bytes:
        raise MeanFlowError(
            f"Training {architecture} requires about {min_bytes / 1e9:.1f} GB, but each process "
            f"has {memory_bytes / 1e9:.1f} GB on {distributed.device}. Choose a smaller --model, "
            "or set --accumulate to skip this check."
        )
    local_batch_size = math.ceil(batch_size / distributed.world_size)
    max_micro_batch_size = max(1, (memory_bytes - parameter_bytes) // divisor // row_bytes)
    # Rounds up to a power of two.
    return 1 << (math.ceil(local_batch_size / max_micro_batch_size) - 1).bit_length()


class Trainer:
    def __init__(
        self,
        model_config: ModelConfig,
        config: TrainingConfig,
        distributed: DistributedContext,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        self.model_config, self.config, self.distributed = model_config, config, distributed
        self.device = torch.device(distributed.device)
        self.accumulation_steps = config.accumulate or estimate_accumulation_steps(
            model_config, config.batch_size, distributed
        )
        host.retain_freed_memory()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.network = DiT(model_config.architecture, len(model_config.class_names))
            if config.weight_init == "paper" and not weights:
                self.network.init_paper_weights()
        if weights:
            self.network.load_weights(weights)
        self.network.to(self.device)
        self.ema = copy.deepcopy(self.network).eval().requires_grad_(False)
        self.parameters = list(self.network.parameters())
        self.ema_parameters = list(self.ema.parameters())
        base_rate = LEARNING_RATE_TIMES_WIDTH[config.optimizer] / model_config.architecture.width
        default_rate = base_rate * (FINE_TUNING_FACTOR if config.init else 1)
        self.learning_rate = config.learning_rate or default_rate
        self.use_bfloat16 = config.precision == "bf16" or (
            config.precision == "auto" and has_bfloat16(distributed.device)
        )
        self.optimizers = self._create_optimizers()
        self.compute_squared_error = (
            torch.compile(compute_squared_error, dynamic=False)
            if config.compile
            else compute_squared_error
        )

    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Returns Adam and, if it is selected, Muon for the transformer blocks' 2-D weights."""
        use_muon = self.config.optimizer == "muon"
        matrices = [p for p in self.network.blocks.parameters() if use_muon and p.ndim == 2]
        muon_parameters = set(matrices)
        adam_parameters = [p for p in self.parameters if p not in muon_parameters]
        adam = torch.optim.Adam(adam_parameters, betas=(0.9, 0.95), fused=True)
        if not use_muon:
            return [adam]
        return [adam, Muon(matrices, self.use_bfloat16 and has_bfloat16(self.distributed.device))]

    def synchronize_ranks(self) -> None:
        """Makes the weights and Muon's dtype identical on all ranks, even if devices differ."""
        # Different CPU models may initialize different weights from the same seed.
        self.distributed.broadcast_from_main(self.parameters)
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon):
                any_uses_float32 = self.distributed.all_reduce_any(not optimizer.use_bfloat16)
                optimizer.use_bfloat16 = not any_uses_float32

    def train_step(
        self, step: int, x: Tensor, class_id: Tensor, noise: NoiseAndTimesteps
    ) -> StepMetrics:
        """Runs one optimizer step, and skips the update if the loss or gradient is not finite.

        `x` and `class_id` are this rank's rows, and `noise` covers the global batch.
        """
        self.network.zero_grad()
        k, n = noise.jvp_row_count, len(noise.t)
        local_noise = noise.select_rows(self.distributed.batch_slice, self.device)
        error_sums = torch.zeros(2, device=self.device)  # over rows with r < t, and with r = t
        # Micro-batches are strided, to distribute the rows with r < t evenly.
        for offset in range(min(self.accumulation_steps, len(x))):
            rows = slice(offset, None, self.accumulation_steps)
            micro_batch_noise = local_noise.select_rows(rows, self.device)
            error = self._compute_error(x[rows], class_id[rows], micro_batch_noise)
            (compute_adaptive_loss(error, self.config.p) * len(error) / n).backward()
            error_groups = error.detach().tensor_split([micro_batch_noise.jvp_row_count])
            error_sums += torch.stack([group.sum() for group in error_groups])
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        self.distributed.all_reduce_sum([error_sums, *gradients])
        norm = torch.nn.utils.get_total_norm(gradients)
        sum_r_below_t, sum_r_equals_t = (error_sums / x[0].numel()).tolist()
        metrics = StepMetrics(
            error=(sum_r_below_t + sum_r_equals_t) / n,
            error_r_equals_t=sum_r_equals_t / (n - k),
            error_r_below_t=sum_r_below_t / k,
            gradient_norm=float(norm),
        )
        if metrics.is_finite:
            if 0 < self.config.clip < metrics.gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip, norm)
            self._update_weights(step)
        return metrics

    def _compute_error(self, x: Tensor, class_id: Tensor, noise: NoiseAndTimesteps) -> Tensor:
        x, class_id = x.to(self.device).contiguous(), class_id.to(self.device).contiguous()
        use_math_backend = (
            self.model_config.architecture.token_count <= MAX_MATH_ATTENTION_TOKENS
            and self.device.type == "cpu"
        )
        attention_context = sdpa_kernel(SDPBackend.MATH) if use_math_backend else nullcontext()
        with torch.autocast(self.device.type, torch.bfloat16, self.use_bfloat16), attention_context:
            return self.compute_squared_error(
                self.network,
                x,
                class_id,
                self.network.num_classes,
                noise,
                self.model_config.guidance,
                self.config.objective == "imf",
            )

    @torch.no_grad()
    def _update_weights(self, step: int) -> None:
        warmup = (step + 1) / WARMUP_STEPS
        cooldown = (self.config.steps - step) / max(1, self.config.cooldown)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = self.learning_rate * min(1, warmup, cooldown)
            optimizer.step()
        # The EMA window is about the last tenth of the steps so far, up to 10,000 steps.
        decay = min(EMA_DECAY, (step + 1) / (step + 10))
        torch._foreach_lerp_(list(self.ema_parameters), list(self.parameters), 1 - decay)

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": self.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    def load_state(self, ema: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Restores the EMA and the optimizers. The constructor loads the network's weights."""
        self.ema.load_state_dict(ema)
        for optimizer, state_dict in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(copy.deepcopy(state_dict))  # the source is memory-mapped
