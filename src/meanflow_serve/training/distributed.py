"""Communication between the ranks of a torchrun job. Without torchrun there is a single rank.

Gradients are all-reduced explicitly, because `torch.func.jvp` does not work through a DDP wrapper.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined]

from meanflow_serve.errors import MeanFlowError
from meanflow_serve.system.devices import resolve_devices

# The other ranks block in a collective while rank 0 saves a checkpoint.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
STORE_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank, with the collective operations that training uses."""

    device: str
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    local_rank: int = 0
    # torchrun's key-value store, set by `join_process_group`. Unlike NCCL, it allows long waits.
    store: Any = None

    @classmethod
    def from_environment(cls, device: str) -> "DistributedContext":
        devices = resolve_devices(device)
        if "LOCAL_WORLD_SIZE" not in os.environ:  # a cluster may set RANK without torchrun
            return cls(devices.primary_device)
        names = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
        rank, world_size, local_world_size, local_rank = (int(os.environ[name]) for name in names)
        if devices.gpus and len(devices.gpus) < local_world_size:
            raise MeanFlowError(
                f"This host has {local_world_size} processes for {len(devices.gpus)} GPUs. "
                "Lower --nproc-per-node."
            )
        device = f"cuda:{devices.gpus[local_rank]}" if devices.gpus else "cpu"
        return cls(device, rank, world_size, local_world_size, local_rank)

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only rank that writes checkpoints and logs."""
        return self.rank == 0

    @property
    def batch_slice(self) -> slice:
        """This rank's rows of the global batch, strided to distribute the rows with r < t."""
        return slice(self.rank, None, self.world_size)

    @contextmanager
    def join_process_group(self) -> Iterator["DistributedContext"]:
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
        if self.world_size == 1:
            yield self
            return
        store, _, _ = next(rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        # torchrun reuses its store when it restarts the ranks, so keys are prefixed per attempt.
        store = PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group(
            "gloo" if self.device == "cpu" else "nccl",
            store=store,
            rank=self.rank,
            world_size=self.world_size,
            timeout=COLLECTIVE_TIMEOUT,
        )
        try:
            yield replace(self, store=store)
        finally:
            dist.destroy_process_group()

    def send_to_local_ranks(self, message: str) -> None:
        """Sends a short `message` from local rank 0 to the other ranks on its host."""
        if self.store is not None:
            self.store.set(f"machine/{self.rank}", message)

    def receive_local_message(self) -> str:
        """Waits without a timeout for the message from this host's local rank 0."""
        return self._wait_for_key(f"machine/{self.rank - self.local_rank}")

    def check_same_state(self, state: str) -> None:
        """Waits without a timeout for every rank's `state`, and raises if they differ."""
        if self.store is None:
            return
        digest = hashlib.sha256(state.encode()).hexdigest()
        self.store.set(f"state/{self.rank}", digest)
        if any(self._wait_for_key(f"state/{rank}") != digest for rank in range(self.world_size)):
            raise MeanFlowError(
                "The ranks differ in their step, settings or dataset. "
                "--data and --out must have the same contents on every host."
            )

    def _wait_for_key(self, key: str) -> str:
        while not self.store.check([key]):  # polls, because signals cannot interrupt `get`
            time.sleep(STORE_POLL_INTERVAL_SECONDS)
        return self.store.get(key).decode()

    def all_reduce_sum(self, tensors: Iterable[Tensor]) -> None:
        """Sums each tensor over all ranks, in place."""
        if self.world_size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def broadcast_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.data, 0)

    def all_reduce_any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any rank. Also acts as a barrier."""
        if self.world_size == 1:
            return flag
        self.all_reduce_sum([true_count := torch.tensor(float(flag), device=self.device)])
        return bool(true_count)
