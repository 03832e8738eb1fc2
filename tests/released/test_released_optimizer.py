"""A released training run, whose Muon used bfloat16, resumes on a CPU without bfloat16."""

import torch

from meanflow_serve.checkpoints.native import Checkpoint
from meanflow_serve.training import trainer
from meanflow_serve.training.run import train
from released_files import EXPECTED_ARRAYS, FILES_0_2, copy_released_files
from training_runs import MatmulDtypeRecorder


def test_released_run_resumes_in_float32_with_stored_momentum(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "has_bfloat16", lambda device: False)
    release_directory = copy_released_files(tmp_path)
    with MatmulDtypeRecorder() as recorder:
        train(release_directory / "data.npz", release_directory / "run", {"steps": 104}, "cpu")
    assert recorder.dtypes == {torch.float32}
    state_dicts = (
        Checkpoint.read(root / "run/ckpt.pt").training["weights"]
        for root in (FILES_0_2, release_directory)
    )
    before, after = (
        torch.cat([state_dict[key].flatten() for key in sorted(state_dict)])[::5]
        for state_dict in state_dicts
    )
    expected = torch.tensor(EXPECTED_ARRAYS["resumed_raw"])  # every fifth weight, four steps later
    assert (after - expected).norm() < 0.05 * (expected - before).norm()
