"""Adapters that PEFT wrote, as `model.path`."""

import json
import shutil

import pytest
import torch

from harness.commands import command, into, read_metrics, read_safetensors
from harness.compare import assert_close, relative_error
from harness.ranks import on_one_rank
from harness.releases import release, write_release
from harness.scenarios import make_run, merged, our_logits, parallel

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CONVERT = {"train": {"train_iters": 0}, "data": {"train": None, "valid": None}}
LORA = {"train": {"trainable": "lora", "train_iters": 1}}


def load(folder, kind=None):
    import transformers

    kind = kind or json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)


def write_adapter(folder, family="qwen3.5-moe", kind=None, **settings):
    """Returns PEFT's model, and writes its base and its adapter."""
    from peft import LoraConfig, get_peft_model

    config, tensors = release(family)
    base = write_release(folder / "base", config, {name: tensor.float() for name, tensor in tensors.items()})
    torch.manual_seed(0)
    model = get_peft_model(load(base, kind), LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder / "adapter")
    return model.eval()


def from_adapter(base, folder):
    return merged(base(), {"model": {"path": str(folder / "adapter")}}, into(folder / "out", export=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "in_proj_qkv"], "target_parameters": EXPERTS},
        {"target_modules": ["v_proj"], "target_parameters": EXPERTS[1:], "kind": "AutoModelForCausalLM"},
        {"target_modules": ["in_proj_qkvz"], "target_parameters": EXPERTS, "family": "qwen3-next", "use_rslora": True},
        {
            "target_modules": ["embed_tokens", "k_proj", "o_proj"],
            "modules_to_save": ["lm_head"],
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"o_proj": 11},
        },
    ],
    ids=["experts", "text model", "separate experts, rsLoRA", "embedding, whole modules, patterns"],
)
@pytest.mark.parametrize("trainable", ["all", "lora"])
def test_a_run_begins_with_pefts_logits(base, rows, tmp_path, settings, trainable):
    ids = torch.tensor([rows[0]["input_ids"]])
    expected = write_adapter(tmp_path, **settings)(ids).logits.detach()
    ours = on_one_rank(
        our_logits, merged(from_adapter(base, tmp_path), {"train": {"trainable": trainable, "global_batch_size": 1}})
    )[0]
    assert relative_error(ours[:, : ids.shape[1]], expected) < 1e-4
    assert relative_error(load(tmp_path / "base")(ids).logits.detach(), expected) > 0.01


def test_one_beside_its_base_is_merged_as_peft_does_even_in_the_tower_that_text_leaves_alone(base, tmp_path):
    expected = write_adapter(tmp_path, target_modules="all-linear").merge_and_unload().state_dict()
    shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    assert "is merged" in command("train", from_adapter(base, tmp_path), CONVERT).succeeded().err
    assert_close(load(tmp_path / "out" / "hf").state_dict(), expected, 1e-6)


def test_it_goes_on_training_with_its_own_settings_and_is_exported_over_its_base(base, rows, tmp_path):
    from peft import PeftModel

    write_adapter(tmp_path, target_modules=["q_proj", "v_proj"], target_parameters=EXPERTS)
    document = merged(from_adapter(base, tmp_path), LORA)
    assert dict(make_run(document).config.lora) == {
        "rank": 3,
        "alpha": 5,
        "dropout": 0,
        "targets": ["attention", "experts"],
    }
    assert "goes on training" in command("train", document, parallel(tp=2, ep=2)).succeeded().err
    ids, adapter = torch.tensor([rows[0]["input_ids"]]), tmp_path / "out" / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tmp_path / "base"
    )
    trained = PeftModel.from_pretrained(load(tmp_path / "base"), adapter)(ids).logits.detach()
    assert relative_error(trained, load(tmp_path / "out" / "hf")(ids).logits.detach()) < 1e-4

    # Our own adapter has the MTP head beside it.
    again = {"model": {"path": str(adapter)}}
    command("train", base(), again, CONVERT, into(tmp_path / "again", export=True)).succeeded()
    assert_close(read_safetensors(tmp_path / "again" / "hf"), read_safetensors(tmp_path / "out" / "hf"), 1e-6)
    shutil.rmtree(tmp_path / "adapter")
    command("train", document, {"train": {"train_iters": 2}}, into(tmp_path / "out")).succeeded()
    assert len(read_metrics(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("settings", "edits", "words"),
    [
        ({"use_dora": True}, {}, ["use_dora", "merge_and_unload"]),
        ({}, {"init_lora_weights": "pissa_niter_4"}, ["init_lora_weights"]),
        ({}, {"base_model_name_or_path": "/no/such/model"}, ["base_model_name_or_path", "/no/such/model"]),
        ({"target_modules": ["conv1d"], "r": 160}, {}, ["conv1d.lora_A", "fits none"]),
        ({"target_modules": ["embed_tokens"], "family": "qwen3.5-dense"}, {}, ["ties the two"]),
        ({"modules_to_save": ["embed_tokens"], "family": "qwen3.5-dense"}, {}, ["ties the two"]),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "family": "qwen3.5-dense"}, {}, ["ties the two"]),
    ],
    ids=["DoRA", "PiSSA", "no base", "convolution", "tied", "tied, one side saved", "tied, both saved"],
)
def test_one_that_cannot_be_applied_is_refused(base, tmp_path, settings, edits, words):
    write_adapter(tmp_path, **{"target_modules": ["q_proj"]} | settings)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    command("train", from_adapter(base, tmp_path), CONVERT, ranks=1).assert_refused(*words)
