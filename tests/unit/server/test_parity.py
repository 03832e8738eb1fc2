"""The smoke check's threshold and the full parity check's cache, without a Triton process."""

import asyncio
import os
from types import SimpleNamespace

import numpy as np
import pytest

from meanflow_serve.clients.connection import ImageResponse
from meanflow_serve.export.parity import ParityResult
from meanflow_serve.repository import SEEDED_SAMPLES_FILE
from meanflow_serve.server.triton import full_parity
from meanflow_serve.server.triton.smoke_check import EngineRejectedError, run_smoke_check


def test_smoke_check_rejects_psnr_just_below_manifest_threshold(model_info, tmp_path):
    zeros = np.zeros((8, 2, 2, 1), np.uint8)
    np.savez(tmp_path / SEEDED_SAMPLES_FILE, class_id=np.arange(8), seed=np.arange(8), image=zeros)

    async def generate(model, class_id, seed):
        # An error of 3 levels is 38.6 dB.
        return ImageResponse(zeros[seed] + 3, model_info.fingerprint)

    def run_check(min_psnr):
        manifest = SimpleNamespace(batch_sizes=(1,), min_psnr=min_psnr, psnr_lower_bound=None)
        model = SimpleNamespace(
            manifest=manifest, engine_directory=tmp_path, ensemble_directory=tmp_path
        )
        staged = SimpleNamespace(private_copy=model, info=model_info, placement=None)
        return asyncio.run(run_smoke_check(SimpleNamespace(generate=generate), staged))

    assert run_check(38.5) > 0
    with pytest.raises(EngineRejectedError, match=r"float32 is 38\.6 dB, and the minimum is 38\.7"):
        run_check(38.7)


@pytest.mark.parametrize("change", ["native backend", "rebuilt plan"])
def test_full_parity_reruns_on_export_host_for_native_backend_or_rebuilt_plan(
    model_info, tmp_path, monkeypatch, change
):
    results = []

    async def evaluate_in_child(function, description):
        results.append(ParityResult(60, 50))
        return results[-1]

    def load_and_count_checks(triton="2.72", native=False, rebuilt_plan=None):
        manifest = SimpleNamespace(
            psnr_lower_bound=50, validation_host="H100", min_psnr=40, model_dump_json=str
        )
        model = SimpleNamespace(manifest=manifest, engine_directory=tmp_path)
        placement = SimpleNamespace(model=model, host_kind="H100", rebuilt_plan=rebuilt_plan)
        staged = SimpleNamespace(
            private_copy=model, info=model_info, placement=placement, uses_native_backend=native
        )
        connection = SimpleNamespace(address=None, unix_socket=None)
        asyncio.run(full_parity.require_full_parity(connection, staged, triton))
        return len(results)

    monkeypatch.setattr(full_parity, "run_in_child", evaluate_in_child)
    (plan := tmp_path / "model.plan").touch()
    options = {"native": True} if change == "native backend" else {"rebuilt_plan": plan}
    assert [
        load_and_count_checks(),
        load_and_count_checks(**options),
        load_and_count_checks(**options),
    ] == [0, 1, 1]
    os.utime(plan, (0, 0))
    assert load_and_count_checks("2.73", **options) == 2
