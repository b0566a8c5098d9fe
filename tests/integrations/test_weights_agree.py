"""mcore-bridge's GPTBridge and our weight table, written apart, load a checkpoint into the same parameters."""

import pytest
import torch

from harness import scenarios, tiny
from tests.integrations import bridged
from tests.integrations.bridged import Case
from tests.integrations.host import WITHOUT_SWIFT, on_one_rank

pytestmark = WITHOUT_SWIFT


def ours(document):
    trainer, _ = scenarios.start_trainer(document)
    return {name: parameter.detach().clone() for name, parameter in trainer.stages[0].named_parameters()}


def theirs(case):
    bridged.start(case)
    held = bridged.named_parameters(bridged.loaded(case))
    return {name: parameter.detach().clone() for name, parameter in held if not name.startswith("visual.")}


def by_section(tensor, config, sections):
    """mcore-bridge's GDN keeps the rows of a key head together. Megatron's, and ours, keep each section whole."""
    heads = config["linear_num_key_heads"]
    served = config["linear_num_value_heads"] // heads
    key, value = config["linear_key_head_dim"], served * config["linear_value_head_dim"]
    rows = [key, key, value, value, served, served][:sections]
    return torch.cat([part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split(rows, dim=1)])


def gates_after_queries(tensor, config):
    """In a KV head's rows, mcore-bridge has each gate follow its query. Megatron, and we, have all queries first."""
    heads = tensor.unflatten(0, (config["num_key_value_heads"], -1, config["head_dim"]))
    return torch.cat([heads[:, :-2:2], heads[:, 1:-2:2], heads[:, -2:]], dim=1).flatten(0, 2)


def in_megatron_order(name, tensor, config):
    match name.rpartition("self_attention.")[2]:
        case "in_proj.weight":
            return by_section(tensor, config, 6)
        case "conv1d.weight":
            return by_section(tensor, config, 3)
        case "linear_qkv.weight":
            return gates_after_queries(tensor, config)
    return tensor


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3.5-tied", "qwen3-next"])
def test_both_load_the_same_parameters(checkpoint, base, family):
    """GDN's output norm needs no allowance: both keep the checkpoint's weight, and neither centres it on zero."""
    folder = checkpoint(family)
    document = scenarios.merged(base(), {"model": {"path": str(folder), "backend": "transformer_engine"}})
    document["data"]["images"] = False  # the random rows hold the image token
    actual, loaded = on_one_rank(ours, document), on_one_rank(theirs, Case(folder, plugin=False))
    expected = {name: in_megatron_order(name, tensor, tiny.text_config()) for name, tensor in loaded.items()}
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]
