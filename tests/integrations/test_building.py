"""What the plugin builds, what it leaves alone, and what it refuses."""

import dataclasses
import shutil

import pytest
import torch

from harness.ranks import RankError
from mcore_qwen35 import UserError
from tests.integrations import bridged
from tests.integrations.bridged import Case
from tests.integrations.host import WITHOUT_SWIFT, on_one_rank, on_ranks

pytestmark = WITHOUT_SWIFT


def describe(module):
    classes = [(name, type(part).__module__, type(part).__name__) for name, part in module.named_modules()]
    return classes, [(name, parameter.shape) for name, parameter in module.named_parameters()]


def built_models(case):
    from megatron.core import parallel_state

    bridged.start(case)
    group = parallel_state.get_embedding_group(check_initialized=False)
    models = [describe(model) for model in bridged.build(case)]
    return models, parallel_state.get_embedding_group(check_initialized=False) is group


@pytest.mark.parametrize(
    ("family", "layout", "pp", "mtp"),
    [
        ("qwen3.5-moe", None, 1, 1),
        ("qwen3.5-tied", None, 2, 1),
        ("qwen3.5-moe", "E|tt|t|tmL", 2, 1),
        ("qwen3-next", "Ettt|tmL", 2, 1),
        ("qwen3-next", "Etttt|L", 2, None),
    ],
)
def test_layouts_that_already_worked_build_the_same_model(checkpoint, family, layout, pp, mtp):
    case = Case(checkpoint(family), layout, pp, options={"mtp_num_layers": mtp})
    assert on_ranks(pp, built_models, case) == on_ranks(pp, built_models, dataclasses.replace(case, plugin=False))


def built_parts(case):
    bridged.start(case)
    (model,) = map(bridged.language_model, bridged.build(case))
    return [describe(layer) for layer in model.decoder.layers], describe(model.mtp) if model.mtp_process else None


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next", "glm4-moe"])
def test_layers_and_head_have_the_classes_of_a_single_stage(checkpoint, family):
    case = Case(checkpoint(family), "Etttt|mL", 2)
    (layers, _), (_, head) = on_ranks(2, built_parts, case)
    assert (layers, head) == on_one_rank(built_parts, case.single_stage())
    assert ("layers.0.mtp_model_layer.mlp.router", "mcore_bridge.model.modules.topk_router", "TopKRouter") in head[0]


def changed_entries():
    from mcore_bridge.model.register import MODEL_MAPPING

    from mcore_qwen35.integrations import register

    stock = dict(MODEL_MAPPING)
    register()
    once = dict(MODEL_MAPPING)
    register()
    assert once == MODEL_MAPPING
    return {name for name, meta in MODEL_MAPPING.items() if meta is not stock[name]}


def test_registering_touches_only_qwen_and_may_be_repeated():
    assert on_one_rank(changed_entries) == {"qwen3_5", "qwen3_next"}


def parameters_on_meta(case, rank):
    from mcore_bridge import get_mcore_model
    from mcore_bridge.model.mm_gpts.qwen3_5 import Qwen3_5Vit
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    from mcore_qwen35.compat.device import stand_in_for_gpu

    stand_in_for_gpu(torch.device("meta"))
    bridged.start(case, pretended_rank=rank)
    model_parallel_cuda_manual_seed(0)
    prepare = Qwen3_5Vit.prepare_model

    def prepare_on_meta(tower, config):
        """transformers builds the vision tower, and knows nothing of Megatron's device."""
        with torch.device("meta"):
            prepare(tower, config)

    Qwen3_5Vit.prepare_model = prepare_on_meta
    torch.nn.Module.to = lambda module, *where, **options: module  # mcore-bridge moves the tower to the GPU
    models = get_mcore_model(bridged.make_config(case))
    return [(name, parameter.numel()) for name, parameter in bridged.named_parameters(models)]


def test_every_stage_of_the_397b_builds(shared_data, tmp_path):
    shutil.copy(shared_data / "configs" / "Qwen3.5-397B-A17B.json", tmp_path / "config.json")
    options = {"params_dtype": torch.bfloat16, "bf16": True, "init_model_with_meta_device": True}
    case = Case(tmp_path, "E(|tt)*30,|mL", 8, options=options)
    sizes = dict(pair for rank in range(8) for pair in on_one_rank(parameters_on_meta, case, rank))
    head, vision = (sum(size for name, size in sizes.items() if name.startswith(part)) for part in ("mtp.", "visual."))
    # The release's own totals.
    assert (sum(sizes.values()) - head - vision, head, vision) == (396_346_350_336, 6_595_568_128, 456_010_480)


def refusal(function, *arguments):
    with pytest.raises(UserError) as caught:
        function(*arguments)
    return str(caught.value)


def start_and_build(case):
    bridged.start(case)
    bridged.build(case)


@pytest.mark.parametrize(
    ("layout", "options", "words"),
    [
        ("Ett|tt|m|L", {}, "later chunk of the first pipeline rank"),
        ("E|tt|tt|mL", {"overlap_p2p_comm": False}, "Set overlap_p2p_comm true"),
        ("Etttt|mL", {"task_type": "embedding"}, "task_type embedding"),
        ("Etttt|mL", {"hc_count": 4}, "hc_count needs"),
    ],
)
def test_what_would_train_wrongly_is_refused_on_every_rank(checkpoint, layout, options, words):
    case = Case(checkpoint("qwen3-next"), layout, 2, options=options)
    for message in on_ranks(2, refusal, start_and_build, case):
        assert layout in message and words in message


def build_with_own_model_class(case):
    from mcore_bridge.model import GPTModel
    from mcore_bridge.model.register import MODEL_MAPPING

    MODEL_MAPPING["qwen3_next"].loader.model_cls = type("Custom", (GPTModel,), {})
    start_and_build(case)


def test_a_model_class_of_the_family_s_own_is_refused(checkpoint):
    case = Case(checkpoint("qwen3-next"), "Etttt|mL", 2)
    assert all("Custom has a forward" in text for text in on_ranks(2, refusal, build_with_own_model_class, case))


def loss_stage_without_labels(case):
    bridged.start(case, pretended_rank=2)
    (model,) = bridged.loaded(case)
    batch = bridged.microbatch(model.config, 0) | {"labels": None}

    def forward():
        model.set_input_tensor(torch.ones(16, 2, 32, device="cuda", requires_grad=True))
        return model(**batch)

    with torch.no_grad():
        logits = forward()
    return logits.shape, refusal(forward)


def test_without_labels_the_loss_stage_gives_logits_but_refuses_to_train(checkpoint):
    shape, message = on_one_rank(loss_stage_without_labels, Case(checkpoint("qwen3-next"), "Etttt|m|L", 3))
    assert shape == (2, 8, 96) and "gives the model no labels" in message


def register_after(change, *model_types):
    from mcore_bridge import GPTBridge
    from mcore_bridge.model import GPTModel

    from mcore_qwen35.integrations import register

    if change == "other arguments":
        GPTModel._postprocess = GPTModel._preprocess
    if change == "removed":
        del GPTBridge._convert_mtp_layer
    register(*model_types)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["other arguments"], "GPTModel._postprocess is missing or takes other"),
        (["removed"], "GPTBridge._convert_mtp_layer is missing or takes other"),
        ([None, "glm4_moe"], "under 'gpt'"),
        ([None, "qwen3.5"], "Did you mean qwen3_5?"),
    ],
)
def test_unknown_hooks_and_names_are_refused(arguments, words):
    assert words in on_one_rank(refusal, register_after, *arguments)


def step_on_a_later_release(case, change):
    """Each change keeps every name and signature."""
    from mcore_bridge import GPTBridge
    from mcore_bridge.model import GPTModel, gpt_model

    postprocess = GPTModel._postprocess

    def rewritten(self, hidden_states, input_ids, position_ids, labels, **others):
        return postprocess(self, hidden_states, input_ids, position_ids, labels, **others)

    GPTModel._postprocess = rewritten
    if change == "the norm is not loaded":
        GPTBridge._set_final_layernorm = lambda self, lm_model, hf_state_dict, to_mcore: None
    if change == "the MTP loss has moved":
        gpt_model.process_mtp_loss = lambda hidden_states, **_: hidden_states.chunk(2)[0]
    return bridged.load_and_step(case)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("the norm is not loaded", "left decoder.final_layernorm.weight unloaded"),
        ("the MTP loss has moved", "gives the MTP head no gradient"),
    ],
)
def test_a_release_that_would_train_wrongly_is_refused_before_any_update(checkpoint, change, words):
    with pytest.raises(RankError, match=f"UserError: .*{words}"):
        on_ranks(2, step_on_a_later_release, Case(checkpoint("qwen3-next"), "Ettttm|L", 2), change)


def test_a_release_that_only_reads_differently_is_accepted(checkpoint):
    case = Case(checkpoint("qwen3-next"), "Ettttm|L", 2)
    expected = on_ranks(1, bridged.load_and_step, case.single_stage())
    bridged.assert_same_step(on_ranks(2, step_on_a_later_release, case, None), expected)


def build_on_megatron(version, case):
    from packaging.version import Version

    from mcore_qwen35.compat import versions

    versions.VERSION = Version(version)
    bridged.start(case, pretended_rank=0)
    return len(bridged.build(case))


def test_an_older_megatron_is_refused_only_where_the_plugin_acts(checkpoint):
    split, whole = (Case(checkpoint("qwen3-next"), layout, 2) for layout in ("Etttt|mL", "Ettt|tmL"))
    assert "0.19 or later, and this is 0.18.2" in on_one_rank(refusal, build_on_megatron, "0.18.2", split)
    assert on_one_rank(build_on_megatron, "0.18.2", whole) == 1
