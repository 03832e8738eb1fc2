"""Builds checkpoints in the published layouts from the manifests in conformance/."""

import argparse
import json
import re
import zlib
from collections import OrderedDict, namedtuple
from functools import partial

import msgpack
import numpy as np
import torch
from safetensors.torch import save_file

from helpers import ROOT

CONFORMANCE_DIRECTORY = ROOT / "tests" / "conformance"
FULL_DEPTH_CASES = ["imf-b2", "pmf-b16", "sit-b4", "mf-b4-flax", "cifar-unet"]
# These cases have the width of size B, but only two or three blocks.
REDUCED_DEPTH_CASES = [
    *("esc", "noamelata", "fd-pmf", "fd-imf", "alphaflow"),
    *("dmf", "dmf-512", "soflow", "imf-diffusers"),
]
IMF_MEAN = torch.tensor([0.86488, -0.27787343, 0.21616915, 0.3738409]).view(4, 1, 1)
IMF_STD = torch.tensor([4.85503674, 5.31922414, 3.93725398, 3.9870003]).view(4, 1, 1)

TensorEntry = namedtuple("TensorEntry", "key shape dtype fill")


def read_manifest(case):
    return json.loads((CONFORMANCE_DIRECTORY / case / "manifest.json").read_text())


def read_shallow_manifest(case):
    """Returns the manifest with one block per stack. The U-Net only loses its optimizer state."""
    manifest = read_manifest(case)
    if case == "cifar-unet":
        del manifest["layout"]["optimizer"]
        return manifest
    for group in manifest["tensors"]:
        group["prefixes"] = [re.sub(r"\{0\.\.\d+\}", "0", prefix) for prefix in group["prefixes"]]
    return manifest


def write_checkpoint(manifest, directory):
    path = directory / manifest["file_name"]
    if manifest["format"] == "orbax":
        write_orbax(build_content(manifest, lambda factory: factory()), path)
    elif manifest["format"] == "folder":
        write_directory(build_content(manifest, lambda factory: torch.from_numpy(factory())), path)
    else:
        torch.save(build_content(manifest, lambda factory: torch.from_numpy(factory())), path)
    return path


def build_lazy_checkpoint(manifest):
    """Returns the deserialized checkpoint, with each tensor as a callable that generates it."""
    content = build_content(manifest, lambda factory: lambda: torch.from_numpy(factory()))
    if manifest["format"] == "folder":
        return next(value for name, value in content.items() if name.endswith(".safetensors"))
    return content


def write_directory(files, directory):
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        else:
            save_file(content, path)


def expand_range(pattern):
    """Expands one inclusive range: "a.{0..1}." becomes ["a.0.", "a.1."]."""
    match = re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", pattern)
    if match is None:
        return [pattern]
    head, first, last, tail = match.groups()
    return [f"{head}{i}{tail}" for i in range(int(first), int(last) + 1)]


def list_tensors(groups):
    return [
        TensorEntry(prefix + key, shape, dtype, fill)
        for group in groups
        for pattern in group["prefixes"]
        for prefix in expand_range(pattern)
        for key, shape, dtype, fill in group["tensors"]
    ]


def make_sincos_table(token_count, width):
    """Returns 2D position embeddings for a square grid: sin and cos of the column, then the row."""
    rows, columns = np.divmod(np.arange(token_count), round(token_count**0.5))
    frequencies = 10000.0 ** -(np.arange(width // 4) / (width // 4))
    parts = [f(np.outer(p, frequencies)) for p in (columns, rows) for f in (np.sin, np.cos)]
    return np.concatenate(parts, axis=1)


def make_array(tensor, salt):
    rule, *args = tensor.fill
    if rule == "uniform":
        low, high = args
        rng = np.random.RandomState(zlib.crc32((salt + tensor.key).encode()))
        values = low + (high - low) * rng.random_sample(tensor.shape)
    elif rule == "values":
        values = np.array(args)
    elif rule == "sincos":
        values = make_sincos_table(*tensor.shape[-2:])
    else:
        raise ValueError(f"{tensor.key}: unknown fill rule {rule!r}")
    return np.asarray(values, tensor.dtype).reshape(tensor.shape)


def build_content(manifest, wrap):
    """Expands the manifest's layout. `wrap` converts each array factory to the stored value."""
    tensors = list_tensors(manifest["tensors"])

    def make_scalar(value, dtype):
        return wrap(partial(np.array, value, dtype))

    def make_zeros(tensor):
        return wrap(partial(np.zeros, tensor.shape, tensor.dtype))

    def make_weights(salt, prefix=""):
        return OrderedDict((prefix + t.key, wrap(partial(make_array, t, salt))) for t in tensors)

    def make_adam_state(first_index, step):
        trainable = (t for t in tensors if t.fill[0] == "uniform")
        return {
            index: {
                "step": make_scalar(step, "float32"),
                "exp_avg": make_zeros(t),
                "exp_avg_sq": make_zeros(t),
            }
            for index, t in enumerate(trainable, first_index)
        }

    directives = {
        "$weights": lambda arg: make_weights(**arg),
        "$decoy": lambda arg: make_weights(**arg),  # a set that must not be sampled
        "$blank": lambda arg: wrap(partial(np.zeros, *arg)),
        "$zeros": lambda _: {t.key: make_zeros(t) for t in tensors},
        "$adam_state": lambda arg: make_adam_state(**arg),
        "$scalar": lambda arg: make_scalar(*arg),
        "$merge": lambda arg: OrderedDict(item for part in arg for item in visit(part).items()),
        "$namespace": lambda arg: argparse.Namespace(**arg),
        "$range": lambda arg: list(range(arg)),
        "$tuple": tuple,
    }

    def visit(node):
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if len(node) == 1 and (name := next(iter(node))).startswith("$"):
            return directives[name](node[name])
        return {key: visit(value) for key, value in node.items()}

    return visit(manifest["layout"])


def write_orbax(content, output_directory):
    """Writes the layout of orbax-checkpoint 0.4.4: zarr arrays in an OCDBT store."""
    import tensorstore as ts

    output_directory.mkdir()
    context = ts.Context()
    transaction = ts.Transaction(atomic=True)

    def open_store(directory):
        base = {"driver": "file", "path": f"{directory.resolve()}/"}
        config = {"max_inline_value_bytes": 100, "max_decoded_node_bytes": 8 << 20}
        spec = {"driver": "ocdbt", "base": base, "config": config}
        return ts.KvStore.open(spec, context=context).result()

    shard = open_store(output_directory / "ocdbt.process_0")
    metadata = {}

    def save_tree(node, path):
        """Stores the arrays under `node`, and returns its tree with placeholders for them."""
        if isinstance(node, dict):
            return {key: save_tree(value, (*path, key)) for key, value in nest_keys(node).items()}
        if isinstance(node, list):
            return [save_tree(value, (*path, index)) for index, value in enumerate(node)]
        names = tuple(map(str, path))
        metadata[str(names)] = {
            "key_metadata": [
                {"key": str(key), "key_type": 1 if isinstance(key, int) else 2} for key in path
            ],
            "value_metadata": {
                "value_type": "None" if node is None else "np.ndarray",
                "skip_deserialize": node is None,
            },
        }
        if node is None:
            return None
        name = ".".join(names)
        spec = {
            "driver": "zarr",
            "kvstore": {**shard.spec().to_json(), "path": name},
            "metadata": {
                "shape": node.shape,
                "chunks": node.shape,
                "dtype": node.dtype.str,
                "compressor": {"id": "zstd", "level": 1},
            },
        }
        array = ts.open(spec, create=True, context=context, transaction=transaction).result()
        array.write(node).result()
        return f"PLACEHOLDER://{name}"

    tree = save_tree(content, ())
    transaction.commit_sync()
    shard.experimental_copy_range_to(open_store(output_directory)).result()
    (output_directory / "checkpoint").write_bytes(msgpack.packb(tree))
    (output_directory / "_METADATA").write_text(
        json.dumps({"tree_metadata": metadata}), encoding="utf-8"
    )


def nest_keys(flat):
    """Sorts keys and splits them at the first dot: {"a.b.c": 1} becomes {"a": {"b.c": 1}}."""
    nested = {}
    for key in sorted(flat):
        head, dot, rest = key.partition(".")
        if dot:
            nested.setdefault(head, {})[rest] = flat[key]
        else:
            nested[head] = flat[key]
    return nested
