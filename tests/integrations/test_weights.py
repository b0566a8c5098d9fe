"""What mcore-bridge loads under a split layout, it saves again bit for bit."""

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations import bridged
from tests.integrations.bridged import Case
from tests.integrations.host import WITHOUT_SWIFT, on_ranks

pytestmark = WITHOUT_SWIFT


def load_and_save(case, target):
    """The rank's parameters, as they were after loading."""
    bridged.start(case)
    models = bridged.loaded(case)
    held = [(name, parameter.detach().clone()) for name, parameter in bridged.named_parameters(models)]
    # Moving off a GPU would copy each tensor, and safetensors refuses two that share memory.
    models[0].config.bridge.save_weights(models, str(target), converter=lambda name, values: (name, values.clone()))
    return held


def check_round_trip(case, target):
    held = [pair for rank in on_ranks(case.world, load_and_save, case, target) for pair in rank]
    assert not [name for name, values in held if values.isnan().any()]
    source, saved = load_file(case.folder / "model.safetensors"), load_file(target / "model.safetensors")
    assert saved.keys() == source.keys()
    assert not [name for name in source if saved[name].dtype != source[name].dtype]
    assert not [name for name in source if not torch.equal(saved[name], source[name])]
    if case.width == 1:
        embedding = next(values for name, values in source.items() if name.endswith("model.embed_tokens.weight"))
        assert all(torch.equal(values, embedding) for name, values in held if "word_embeddings" in name)


@pytest.mark.parametrize(("layout", "pp"), [*bridged.LAYOUTS, ("Ett|tt||mL", 2)])
@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3.5-tied", "qwen3-next"])
def test_round_trip_is_exact(checkpoint, tmp_path, family, layout, pp):
    check_round_trip(Case(checkpoint(family), layout, pp), tmp_path)


@pytest.mark.parametrize("layout", ["Ett|tt|mL", "Etttt|m|L"])
def test_another_family_needs_no_code(checkpoint, tmp_path, layout):
    check_round_trip(Case(checkpoint("glm4-moe"), layout, 3), tmp_path)


def test_round_trip_is_exact_with_tensor_and_expert_parallelism(checkpoint, tmp_path):
    options = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "expert_model_parallel_size": 2}
    check_round_trip(Case(checkpoint("qwen3.5-moe"), "Etttt|m|L", 3, width=2, options=options), tmp_path)


def save_distributed(case, target):
    from megatron.core import dist_checkpointing

    bridged.start(case)
    (model,) = bridged.loaded(case)
    dist_checkpointing.save(model.sharded_state_dict(), str(target))


def load_distributed(case, target):
    from megatron.core import dist_checkpointing

    bridged.start(case)
    (model,), (expected,) = bridged.build(case), bridged.loaded(case)
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(target)))
    pairs = zip(model.named_parameters(), expected.parameters(), strict=True)
    return [name for (name, actual), wanted in pairs if not torch.equal(actual, wanted)]


@pytest.mark.parametrize(("written", "read"), [("Ett|tt|mL", "Etttt|m|L"), ("Etttt|m|L", "Ett|tt|mL")])
def test_megatron_checkpoint_of_a_tied_model_moves_between_layouts(checkpoint, tmp_path, written, read):
    folder = checkpoint("qwen3.5-tied")
    on_ranks(3, save_distributed, Case(folder, written, 3), tmp_path)
    assert on_ranks(3, load_distributed, Case(folder, read, 3), tmp_path) == [[], [], []]
