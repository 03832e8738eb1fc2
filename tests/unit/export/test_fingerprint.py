import shutil

import meanflow_serve
from meanflow_serve.export.fingerprint import compute_content_digest


def test_content_digest_depends_on_content_and_not_on_path(latent_checkpoint, small_vae, tmp_path):
    generator = meanflow_serve.load(latent_checkpoint)
    vae_copy = str(shutil.copytree(small_vae, tmp_path / "moved"))
    digests = [compute_content_digest(generator)]
    assert (
        compute_content_digest(meanflow_serve.load(latent_checkpoint, vae=vae_copy)) == digests[0]
    )
    for weight in (generator.network.head.bias, generator.decoder.decoder.conv_out.bias):
        weight[0] += 1
        digests.append(compute_content_digest(generator))
    for override in ({"latent_scale": 0.4}, {"steps": 2}, {"noise_scale": 2}):
        digests.append(compute_content_digest(meanflow_serve.load(latent_checkpoint, **override)))
    assert len(set(digests)) == 6
