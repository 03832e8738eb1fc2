"""End-to-end serving on a GPU through a real Triton. Skipped without the server's packages."""

import pytest
from test_gpu_engines import skip_unless_installed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("engine", ["tensorrt", "torch", "onnx"])
def test_gpu_engines_serve(engine, tmp_path):
    for name in ("aiohttp", "httpx", "tritonclient"):
        pytest.importorskip(name)
    skip_unless_installed(engine)
    import httpx

    import meanflow_serve
    from helpers import PIXEL_MODEL_CONFIG, check_served_image
    from support.harness import make_random_checkpoint, run_server

    make_random_checkpoint(PIXEL_MODEL_CONFIG).save(path := tmp_path / "ckpt.pt")
    with run_server(path, "--engine", engine, "--device", "cuda") as server:
        check_served_image(server, meanflow_serve.load(path), 1, 1)
        assert httpx.get(f"{server.url}/info").json()["device"].startswith("cuda")
