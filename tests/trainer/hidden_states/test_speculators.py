"""Files in the form that vLLM writes for speculators. Their values are transformers'."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from harness.commands import command, into
from harness.scenarios import merged
from harness.stores import DFLASH, HEAD, assert_same_run, trained

LAYER_IDS = [1, 3, 4]


@pytest.fixture(scope="module")
def prepared(small, rows, transformers_states, tmp_path_factory):
    """The `data:` keys for what speculators leaves: an Arrow dataset, with a folder of states in it."""
    from datasets import Dataset

    folder = tmp_path_factory.mktemp("prepared")
    masks = [[int(label != -100) for label in row["labels"]] for row in rows]
    columns = {"input_ids": [row["input_ids"] for row in rows], "loss_mask": masks, "seq_len": list(map(len, masks))}
    Dataset.from_dict(columns).with_format("torch").save_to_disk(folder)
    (folder / "hidden_states").mkdir()
    for number, (row, (residuals, _)) in enumerate(zip(rows, transformers_states, strict=True)):
        tensors = {"hidden_states": residuals[LAYER_IDS].transpose(0, 1).contiguous()}
        tensors["token_ids"] = torch.tensor(row["input_ids"])
        save_file(tensors, folder / "hidden_states" / f"hs_{number}.safetensors")
    keys = {"train": str(folder), "hidden_states": str(folder / "hidden_states"), "hidden_state_layers": [3, 1, 4]}
    return {"data": keys}


@pytest.mark.parametrize("drafter", [HEAD, DFLASH], ids=["mtp", "dflash"])
def test_a_run_from_them_is_the_online_run_also_where_rows_are_truncated(small, prepared, drafter, run_once, tmp_path):
    document = merged(small, drafter, {"data": {"seq_length": 20, "too_long": "truncate", "packing": True}})
    # Two implementations of the trunk agree to 1e-4, as everywhere that we compare with transformers.
    assert_same_run(trained(tmp_path, document, prepared), run_once(document), tolerance=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": {"hidden_state_layers": None}}, "don't say which layers"),
        ({"data": {"hidden_state_layers": [1, 2, 3]}}, "largest id must be 4"),
        ({"data": {"hidden_state_layers": [4]}}, ", 3, 32]"),
        (merged(DFLASH, {"dflash": {"target_layer_ids": [1]}}), "vLLM's id 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_that_are_unknown_or_wrong_are_refused(small, prepared, change, words, tmp_path):
    command(
        "train", small, HEAD, prepared, {"data": {"train": small["data"]["train"]}}, change, into(tmp_path)
    ).assert_refused(words)


def test_a_row_with_no_file_is_named(small, prepared, tmp_path):
    folder = shutil.copytree(prepared["data"]["hidden_states"], tmp_path / "states")
    (folder / "hs_1.safetensors").unlink()
    data = {"data": {"train": small["data"]["train"], "hidden_states": str(folder)}}
    command("train", small, HEAD, prepared, data, into(tmp_path / "run")).assert_refused("no states for 1 ", "line 2")
