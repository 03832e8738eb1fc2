import logging

import pytest
from PIL import Image

import meanflow_serve
from meanflow_serve.checkpoints.families.family import get_default_class_names
from meanflow_serve.checkpoints.hub import DEMO_CHECKPOINT
from meanflow_serve.training.class_matching import match_classes
from meanflow_serve.training.run import train

IMAGENET_CLASS_NAMES = get_default_class_names(1000)


def test_names_match_as_in_requests_and_match_count_is_logged(caplog):
    names = ("Tinca tinca", "golden_retriever", "n01440764", "crane", "007", "1000")
    assert match_classes(names, IMAGENET_CLASS_NAMES) == [0, 207, None, None, 7, None]
    assert "3 of 6 classes matched" in caplog.text and "'n01440764', 'crane'" in caplog.text


@pytest.mark.parametrize(
    ("names", "model_names", "expected"),
    [
        (("Crane", "crane", "CRANE"), ("crane", "Crane"), [1, 0, None]),
        (("0", "02", "3"), ("1", "2", "3"), [None, 1, 2]),
        (("cafe\u0301",), ("tea", "Café"), [1]),
    ],
)
def test_names_take_precedence_over_indices_and_exact_over_normalized_names(
    names, model_names, expected
):
    assert match_classes(names, model_names) == expected


def test_complete_wordnet_ids_match_imagenet_in_order():
    wordnet_ids = tuple(f"n{1440764 + i:08d}" for i in range(1000))
    assert match_classes(wordnet_ids, IMAGENET_CLASS_NAMES) == list(range(1000))


def test_fine_tuning_demo_keeps_embeddings_for_labels_0_to_9(tmp_path, demo_generator, caplog):
    caplog.set_level(logging.INFO, "meanflow_serve")
    for label in range(10):
        (directory := tmp_path / "data" / str(label)).mkdir(parents=True)
        Image.new("L", (28, 28), label).save(directory / "a.png")
    settings = {"init": str(DEMO_CHECKPOINT), "steps": 1, "batch_size": 2, "learning_rate": 1e-12}
    train(tmp_path / "data", tmp_path / "run", settings, "cpu")
    embedding = meanflow_serve.load(tmp_path / "run").network.class_embedding.weight
    assert embedding.allclose(demo_generator.network.class_embedding.weight, atol=1e-6)
    assert "10 of 10 classes matched" in caplog.text
