"""One step under a split layout gives the losses and gradients of mcore-bridge's own run on a single stage."""

import pytest

from harness.tiny import write_checkpoint
from tests.integrations.bridged import LAYOUTS, Case, assert_same_step, load_and_step
from tests.integrations.families import FAMILIES
from tests.integrations.host import WITHOUT_SWIFT, on_ranks

pytestmark = WITHOUT_SWIFT

_single_stage = {}


def check(case):
    reference = case.single_stage()
    if repr(reference) not in _single_stage:
        _single_stage[repr(reference)] = on_ranks(reference.world, load_and_step, reference)
    assert_same_step(on_ranks(case.world, load_and_step, case), _single_stage[repr(reference)])


@pytest.mark.parametrize(("layout", "pp"), LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3.5-tied", "qwen3-next"])
def test_layout_changes_nothing(checkpoint, family, layout, pp):
    check(Case(checkpoint(family), layout, pp))


@pytest.mark.parametrize(
    ("family", "layout", "pp"),
    [
        ("qwen3-next-tied", "Etttt|m|L", 3),
        ("qwen3-next", "Ettttm|L", 2),
        ("qwen3-next-tied", "Ettttm|L", 2),
        ("qwen3.5-moe", "Etttt||m||L", 5),
        ("qwen3.5-moe", "Ett|t|t||m|L", 3),
        ("glm4-moe", "Etttt|m|L", 3),
    ],
)
def test_other_places_of_the_head_and_other_families(checkpoint, family, layout, pp):
    check(Case(checkpoint(family), layout, pp))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (1, {"mtp_num_layers": 3, "mtp_shared_weights": True, "calculate_per_token_loss": False}),
        (1, {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}),
        (2, {"tensor_model_parallel_size": 2, "sequence_parallel": True, "expert_model_parallel_size": 2}),
        (2, {"mtp_decoder_input_detach": True}),
    ],
    ids=["three steps", "recompute", "TP2 EP2", "DP2"],
)
def test_options_hold_on_a_stage_of_their_own(checkpoint, family, width, options):
    steps = "m" * options.get("mtp_num_layers", 1)  # mcore-bridge 1.8 wants an m for each, though they share weights.
    check(Case(checkpoint(family), f"Etttt|{steps}|L", 3, width, options=options))


def test_two_mtp_layers_share_a_stage(tmp_path):
    config, tensors = FAMILIES["glm4-moe"]()
    tensors |= {name.replace("layers.4", "layers.5"): -held for name, held in tensors.items() if "layers.4" in name}
    check(Case(write_checkpoint(tmp_path, config, tensors), "Etttt|mm|L", 3, options={"mtp_num_layers": 2}))
