"""Captures hidden states and trains from them, through the commands."""

import pytest

from harness.commands import command, into, read_metrics, read_safetensors
from harness.compare import assert_close

HEAD = {"train": {"trainable": "mtp"}}
DFLASH = {
    "train": {"trainable": "dflash"},
    "dflash": {"target_layer_ids": [0, 2], "block_size": 4, "num_hidden_layers": 1, "num_anchors": 6},
}


def stored(folder):
    return {"data": {"hidden_states": str(folder)}}


def capture(folder, *documents, arguments=(), **options):
    return command("capture", *documents, arguments=["--to", folder, *arguments], **options)


def trained(folder, *documents, **options):
    """Trains and exports. Returns the folder."""
    command("train", *documents, into(folder, export=True), **options).succeeded()
    return folder


def exported(folder):
    export = folder / "dflash" if (folder / "dflash").exists() else folder / "hf"
    return {name: tensor.float() for name, tensor in read_safetensors(export).items()}


def assert_same_run(actual, expected, tolerance=1e-5, export_tolerance=None):
    """Every loss, in training and in validation, the gradient norm, and the export."""

    def numbers(row):
        names = [name for name in row if "loss" in name or "accept" in name or name == "grad_norm"]
        return {name: row[name] for name in names if row[name] is not None and name != "router_loss"}

    for ours, theirs in zip(read_metrics(actual), read_metrics(expected), strict=True):
        assert {"lm_loss", "grad_norm"} < numbers(theirs).keys()
        assert numbers(ours) == pytest.approx(numbers(theirs), rel=tolerance)
    assert_close(exported(actual), exported(expected), export_tolerance or tolerance)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
