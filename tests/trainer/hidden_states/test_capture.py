"""`capture`, and the store that it writes."""

import json
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from harness import tiny
from harness.commands import command, into
from harness.compare import relative_error
from harness.ranks import on_one_rank
from harness.scenarios import merged, parallel
from harness.stores import DFLASH, HEAD, assert_same_run, capture, exported, files_of, stored, trained
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.hidden_states.store import Store


def documents_in(store, rows):
    from mcore_qwen35.trainer.hidden_states.documents import key_of

    documents = [np.array(row["input_ids"]) for row in rows]
    return [tokens for tokens in documents if store.index.find(np.array([key_of(tokens)]))[0] >= 0]


def test_the_states_are_transformers(store, rows, transformers_states):
    opened = Store(store)
    documents = documents_in(opened, rows)
    assert len(documents) == opened.manifest.documents > 40
    for row, (residuals, normed) in zip(rows, transformers_states, strict=True):
        for tokens in documents_in(opened, [row]):
            states = opened.read(tokens, opened.names)
            expected = {"hidden": normed, "layer_0": residuals[1], "layer_2": residuals[3]}
            assert states.keys() == expected.keys()
            assert max(relative_error(states[name], expected[name]) for name in expected) < 1e-4
    assert sum(len(load_file(path)["hidden"]) for path in store.glob("states-*")) == opened.manifest.tokens


def _die_before_the_second_shard_is_named():
    from mcore_qwen35.trainer.hidden_states.store import ShardWriter

    finish, calls = ShardWriter.finish, []

    def finish_or_die(self):
        if calls:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(finish(self))

    ShardWriter.finish = finish_or_die


def test_a_killed_capture_resumed_on_other_ranks_and_waves_gives_the_same_bytes(small, store, tmp_path):
    folder = tmp_path / "store"
    assert capture(folder, small, DFLASH, prepare=_die_before_the_second_shard_is_named).status == -signal.SIGKILL
    (first,) = folder.glob("states-*.safetensors")
    written = first.stat()
    assert list(folder.glob("*.partial"))
    command("train", small, HEAD, stored(folder), into(tmp_path / "run")).assert_refused("lacks", "shards")
    result = capture(folder, small, DFLASH, arguments=["--wave-tokens", 1], ranks=2).succeeded()
    assert "Resuming: 1 of its" in result.out
    assert files_of(folder) == files_of(store) and first.stat().st_mtime_ns == written.st_mtime_ns


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def test_a_flipped_bit_anywhere_is_caught(store, rows, tmp_path):
    folder = shutil.copytree(store, tmp_path / "store")
    documents = documents_in(Store(folder), rows)
    generator = random.Random(0)
    for name in ("store.json", "index.safetensors", "states-000000.safetensors"):
        bits = 8 * (folder / name).stat().st_size
        # A shard begins with its header and its CRCs.
        for bit in [*generator.sample(range(8 * 700), 60), *generator.sample(range(bits), 30), bits - 1]:
            flip(folder / name, bit)
            with pytest.raises(UserError, match="damaged"):
                opened = Store(folder)
                for tokens in documents:
                    opened.read(tokens, opened.names)
            flip(folder / name, bit)


def test_a_run_stops_at_a_damaged_shard_and_capture_mends_it(small, store, tmp_path):
    folder = shutil.copytree(store, tmp_path / "store")
    shard = folder / "states-000000.safetensors"
    values = load_file(shard)["hidden"][3].numpy().tobytes()
    flip(shard, 8 * shard.read_bytes().index(values))
    result = command("train", small, HEAD, stored(folder), parallel("m|L"), into(tmp_path / "run"))
    result.assert_refused(str(shard), "damaged")
    assert not (tmp_path / "run" / "checkpoints").exists()
    shard.unlink()
    (folder / "index.safetensors").unlink()
    capture(folder, small, DFLASH).succeeded()
    assert files_of(folder) == files_of(store)


def test_a_shard_that_is_cut_short_is_refused_at_the_start(small, store, tmp_path):
    folder = shutil.copytree(store, tmp_path / "store")
    shard = max(folder.glob("states-*"))
    os.truncate(shard, shard.stat().st_size - 1)
    capture(folder, small, DFLASH).assert_refused(shard.name, "damaged")
    command("train", small, HEAD, stored(folder), into(tmp_path / "run")).assert_refused(shard.name, "damaged")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def _leave_room(free):
    usage = shutil.disk_usage(".")
    shutil.disk_usage = lambda folder: usage._replace(free=free)


def test_it_says_its_size_and_refuses_a_disk_that_is_too_small(small, store, tmp_path):
    needed = Store(store).manifest.tokens * 3 * 32 * 4
    result = capture(tmp_path, small, DFLASH, prepare=partial(_leave_room, needed - 1))
    result.assert_refused("needs", "free")
    assert f"{needed / 2**20:.1f} MiB" in result.out and list(files_of(tmp_path)) == [".lock"]


def test_nothing_in_the_folder_is_replaced(small, store, tmp_path):
    before = files_of(store)
    capture(store, small).assert_refused("holds hidden, layer_0, layer_2")
    capture(store, small, DFLASH, {"data": {"seq_length": 20, "too_long": "truncate"}}).assert_refused("other data")
    assert files_of(store) == before
    (tmp_path / "notes.txt").touch()
    capture(tmp_path, small).assert_refused("holds notes.txt")


def test_a_hub_dataset_beside_a_public_file_keeps_the_store_private(tmp_path):
    from mcore_qwen35.trainer.runtime.privacy import keep_as_private_as_each

    public = [Path(os.devnull)]
    from_the_hub = []
    tmp_path.chmod(0o755)
    keep_as_private_as_each(tmp_path, [public])
    assert tmp_path.stat().st_mode & 0o777 == 0o755
    keep_as_private_as_each(tmp_path, [from_the_hub, public])
    assert tmp_path.stat().st_mode & 0o777 == 0o700


def test_an_index_that_no_capture_wrote_is_not_replaced(small, tmp_path):
    (tmp_path / "index.safetensors").write_bytes(b"another program's")
    capture(tmp_path, small).assert_refused("holds index.safetensors")
    assert files_of(tmp_path) == {"index.safetensors": b"another program's"}


def test_a_row_whose_states_are_not_finite_is_named(small, tmp_path):
    config = tiny.text_config(moe=False, layers=(tiny.ATTENTION,))
    tensors = tiny.random_tensors(config)
    tensors["model.norm.weight"][:] = 3e38
    model = {"model": {"path": str(tiny.write_checkpoint(tmp_path / "model", config, tensors))}}
    capture(tmp_path / "store", small, model).assert_refused("NaN or an infinity", "train.jsonl, line 1")
    assert not list((tmp_path / "store").glob("states-*.safetensors"))


def _peak_on_the_device(document, folder):
    import yaml

    from mcore_qwen35.cli.main import run_command
    from mcore_qwen35.planner.virtual_gpu.counts import MEMORY

    folder.with_suffix(".yaml").write_text(yaml.safe_dump(document))
    assert run_command(["capture", str(folder.with_suffix(".yaml")), "--to", str(folder)]) == 0
    return MEMORY.peak


@pytest.mark.gpu
def test_the_peak_memory_is_the_same_with_twice_the_layers(small, model_folder, rows, tmp_path):
    data = {"data": {"train": str(tiny.write_rows(tmp_path / "rows.jsonl", rows[:3])), "valid": None}}
    peaks = []
    for repeats in (2, 4):
        model = {"model": {"path": str(model_folder(layers=(tiny.GDN, tiny.ATTENTION) * repeats))}}
        peaks.append(on_one_rank(_peak_on_the_device, merged(small, data, model), tmp_path / str(repeats)))
    assert peaks[0] == peaks[1] > 0


def from_store_and_online(document, folder):
    capture(folder / "store", document).succeeded()
    from_store = trained(folder / "run", document, stored(folder / "store"))
    assert_same_run(from_store, trained(folder / "online", document))
    return from_store


def test_a_lora_checkpoint_is_a_source_and_stays_needed(small, tmp_path):
    command("train", small, {"train": {"trainable": "lora", "train_iters": 1}}, into(tmp_path / "tuned")).succeeded()
    document = merged(small, HEAD, {"model": {"path": str(tmp_path / "tuned")}})
    run = from_store_and_online(document, tmp_path)
    expected = exported(run)
    moved = (tmp_path / "tuned" / "checkpoints" / "iter_0000001").rename(tmp_path / "moved")
    shutil.rmtree(run / "hf")
    command("export", document, into(run)).assert_refused("iter_0000001, which is gone")
    command("export", document, into(run), arguments=["--source", moved]).succeeded()
    assert all(torch.equal(tensor, expected[name]) for name, tensor in exported(run).items())


def test_a_peft_adapter_is_a_source(small, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(small["model"]["path"]), settings).save_pretrained(
        tmp_path / "a"
    )
    from_store_and_online(merged(small, HEAD, {"model": {"path": str(tmp_path / "a")}}), tmp_path)
    command("train", small, HEAD, stored(tmp_path / "store"), into(tmp_path / "base")).assert_refused("other weights")


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_a_quantised_release_is_a_source_and_stays_quantised(small, kind, tmp_path):
    from harness.releases import quantised_release

    torch.manual_seed(0)
    quantised_release(tmp_path / "model", kind)
    document = merged(small, HEAD, {"model": {"path": str(tmp_path / "model")}})
    capture(tmp_path / "store", document).succeeded()
    from_store = trained(tmp_path / "run", document, stored(tmp_path / "store"))
    # The head of a quantised export is bf16, where a difference of 1e-7 may round to one step of 2 ** -8.
    assert_same_run(from_store, trained(tmp_path / "online", document), export_tolerance=2**-7)
    assert any(path.samefile(tmp_path / "model" / "a.safetensors") for path in (from_store / "hf").iterdir())
    assert "quantization_config" in json.loads((from_store / "hf" / "config.json").read_text())
