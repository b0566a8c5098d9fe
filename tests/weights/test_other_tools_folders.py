"""Model folders as other tools leave them. What transformers loads is the reference."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from harness.chat import CHATML, write_tokenizer
from harness.commands import assert_identical, command, into, read_safetensors
from harness.drafters import write_their_drafter
from harness.releases import release, write_release
from harness.tiny import random_tensors, text_config, write_checkpoint, write_rows
from mcore_qwen35 import UserError
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.weights.drafters.finding import open_drafter
from mcore_qwen35.weights.sources import hub
from mcore_qwen35.weights.sources.models import locate_model

WRAPPED = "model.language_model."


def converted(source, tmp_path):
    document = {"model": {"path": str(source), "dtype": "float32"}, "train": {"train_iters": 0}}
    command("train", document, into(tmp_path / "run", export=True)).succeeded()
    return tmp_path / "run" / "hf"


def as_transformers_loads(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.state_dict()


@pytest.mark.parametrize("old_shards", ["there", "gone", "named in the config"])
def test_a_file_saved_over_an_older_models_shards_is_the_model(tmp_path, old_shards):
    config = text_config()
    tensors = random_tensors(config)
    folder = write_checkpoint(tmp_path / "model", config, {name: -held for name, held in tensors.items()}, shards=2)
    name = "model.safetensors"
    if old_shards == "named in the config":
        name = "newer.safetensors"
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    save_file(tensors, folder / name, {"format": "pt"})
    for shard in folder.glob("model-*") if old_shards == "gone" else ():
        shard.unlink()
    exported = converted(folder, tmp_path)
    assert_identical(as_transformers_loads(exported), as_transformers_loads(folder))
    assert_identical(read_safetensors(exported), tensors)


@pytest.mark.parametrize("fault", ["doubled", "flat names", "flat names and a tower", "flat config"])
def test_an_exports_config_and_names_agree(tmp_path, fault):
    config, tensors = release("qwen3.6")
    expected = as_transformers_loads(write_release(tmp_path / "sound", config, tensors))
    if fault in ("flat names", "flat config"):
        tensors = {name: held for name, held in tensors.items() if ".visual." not in name}
    if fault == "flat config":
        config = config["text_config"] | {"architectures": ["Qwen3_5MoeForCausalLM"]}
    stored = {"doubled": WRAPPED + "language_model." * 2, "flat config": WRAPPED}.get(fault, "model.")
    renamed = {name.replace(WRAPPED, stored): held for name, held in tensors.items()}
    exported = converted(write_release(tmp_path / "model", config, renamed), tmp_path)
    is_wrapped = "text_config" in json.loads((exported / "config.json").read_text())
    assert is_wrapped == (fault in ("doubled", "flat names and a tower"))
    prefix = WRAPPED if is_wrapped else "model."
    assert_identical(read_safetensors(exported), {name.replace(WRAPPED, prefix): tensors[name] for name in tensors})
    assert_identical(as_transformers_loads(exported), expected)


@pytest.mark.parametrize("generation_config", [None, {"eos_token_id": 0, "top_k": 20, "do_sample": True}])
def test_a_base_model_that_is_trained_on_chat_stops_at_the_end_of_its_turn(tmp_path, generation_config):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = text_config(vocab_size=300) | {"eos_token_id": 0}
    model = write_tokenizer(write_checkpoint(tmp_path / "base", config, random_tensors(config)), ["a b"], 300, CHATML)
    if generation_config:
        (model / "generation_config.json").write_text(json.dumps(generation_config))
    stops = {}
    for name, row in (("chat", {"prompt": "a", "completion": "b"}), ("text", {"text": "a b"})):
        data = {"train": str(write_rows(tmp_path / f"{name}.jsonl", [row])), "seq_length": 32}
        document = {"model": {"path": str(model)}, "data": data, "train": {"train_iters": 1, "global_batch_size": 1}}
        command("train", document, into(tmp_path / name, export=True)).succeeded()
        stops[name] = AutoModelForCausalLM.from_pretrained(tmp_path / name / "hf").generation_config.eos_token_id
    assert stops == {"chat": [AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("<|im_end|>"), 0], "text": 0}


def test_an_adapter_on_the_hub_with_a_config_and_no_weights_lies_over_its_base(tmp_path, model_folder, monkeypatch):
    def snapshot_download(repository, allow_patterns):
        (snapshot := tmp_path / "snapshot").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in adapter.glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(model_folder())}))
    save_file({"a": torch.zeros(1)}, adapter / "adapter_model.safetensors")
    shutil.copy(model_folder() / "config.json", adapter)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "_answers", {})
    source = locate_model("someone/adapter")
    assert (source.weights_folder(), source.adapter) == (model_folder(), tmp_path / "snapshot")


@pytest.mark.parametrize("level", ["", "dflash_config."])
@pytest.mark.parametrize(
    "setting",
    [{"sample_from_anchor": True}, {"query_zero_predicts_next": True}, {"markov_rank": 8}, {"draft_vocab_size": 9}],
    ids=min,
)
def test_a_dflash_key_that_may_change_the_computation_is_refused(tmp_path, level, setting):
    folder = write_their_drafter(tmp_path / "drafter")
    opened = partial(open_drafter, str(folder), "dflash.path", read_architecture(text_config(), "the model"))
    config = json.loads((folder / "config.json").read_text()) | {"sample_from_anchor": False, "_commit_hash": "a"}
    (folder / "config.json").write_text(json.dumps(config))
    assert opened().num_steps == 3
    (config["dflash_config"] if level else config).update(setting)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f": {level}{min(setting)} is "):
        opened()
