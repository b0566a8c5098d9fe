"""Each fault of a stage without decoder layers, without the plugin and with it.

The plugin file is loaded, the groups are made and the batches are cut by ms-swift's own functions.
"""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from harness.ranks import RankError
from mcore_qwen35.integrations import MS_SWIFT_PLUGIN
from mcore_qwen35.layout.placement import EMBEDDING
from tests.integrations import bridged
from tests.integrations.bridged import Case
from tests.integrations.host import WITH_SWIFT, on_one_rank, on_ranks

pytestmark = WITH_SWIFT


def start_swift(case):
    """Returns the arguments."""
    from swift.arguments import BaseArguments
    from swift.megatron.arguments.megatron_args import MegatronArguments
    from swift.megatron.utils.megatron_lm_utils import _initialize_mpu

    defaults = {field.name: field.default for field in dataclasses.fields(MegatronArguments)}
    settings = {
        "external_plugins": [str(MS_SWIFT_PLUGIN)] if case.plugin else [],
        "custom_register_path": [],
        "pipeline_model_parallel_size": case.pp,
        "pipeline_model_parallel_layout": case.layout,
        "task_type": "causal_lm",
        "padding_free": False,
    }
    args = SimpleNamespace(**defaults | settings)
    BaseArguments._import_external_plugins(args)
    MegatronArguments._init_vpp_size(args)
    bridged.join_world()
    _initialize_mpu(args)
    return args


def built_heads(case):
    start_swift(case)
    return [bridged.language_model(model).mtp_process for model in bridged.build(case)]


@pytest.mark.parametrize("plugin", [False, True])
def test_head_builds_on_a_stage_without_layers(checkpoint, plugin):
    case = Case(checkpoint("qwen3.5-moe"), "E|tt|tt|mL", 2, plugin=plugin)
    assert on_ranks(2, built_heads, case) == [[False, False], [False, True]]


def left_unloaded(case):
    """The parameters that loading leaves as they were, or the assertion that it stops at."""
    start_swift(case)
    try:
        models = bridged.loaded(case)
    except AssertionError as error:
        return str(error).rpartition("mg_key: ")[2]
    return {name for name, parameter in bridged.named_parameters(models) if parameter.isnan().any()}


def test_final_norm_is_loaded_by_its_owner(checkpoint):
    case, norm = Case(checkpoint("qwen3.5-moe"), "Etttt|mL", 2), "decoder.final_layernorm.weight"
    assert on_ranks(2, left_unloaded, dataclasses.replace(case, plugin=False)) == [{norm}, norm]
    assert on_ranks(2, left_unloaded, case) == [set(), set()]


@pytest.fixture(scope="module")
def split(checkpoint):
    """`split(family, plugin)`: a layout whose head is on another stage than the loss."""
    return lambda family, plugin: Case(checkpoint(family), "Ett|ttm|L", 3, plugin=plugin)


def test_head_and_its_embedding_are_loaded_by_their_owner(split):
    first, head, last = on_ranks(3, left_unloaded, split("qwen3.5-moe", plugin=False))
    assert (first, last) == (set(), EMBEDDING)
    assert {EMBEDDING, "mtp.layers.0.eh_proj.weight", "mtp.layers.0.mtp_model_layer.mlp.router.weight"} <= head
    assert on_ranks(3, left_unloaded, split("qwen3.5-moe", plugin=True)) == [set(), set(), set()]


def watched_step(case):
    """One step, with what this rank saw on the way. Only its first micro-batch's tensors are kept."""
    from megatron.core import parallel_state
    from swift.megatron.trainers import MegatronTrainer

    trainer = MegatronTrainer.__new__(MegatronTrainer)
    trainer.args = start_swift(case)
    if case.plugin or case.pp == 1:
        models = bridged.loaded(case)
    else:
        models = bridged.build(case)  # which mcore-bridge can't load
        for parameter in models[0].parameters():
            parameter.data.normal_(std=0.1)
    seen, inner = {}, bridged.language_model(models[-1])

    def keep(name, tensor):
        seen.setdefault(name, tensor if tensor is None else tensor.detach().clone())

    def watch(model, args, kwargs, output):
        keep("labels", kwargs["labels"])
        keep("sent", output)

    models[-1].register_forward_hook(watch, with_kwargs=True)
    if inner.pre_process:
        inner.embedding.register_forward_hook(lambda module, args, output: keep("embeddings", output))
    if inner.mtp_process:
        inner.mtp.layers[0].register_forward_hook(lambda module, args, output: keep("head", output[0]))
    step = bridged.step(models, trainer.forward_step)
    group = parallel_state.get_embedding_group(check_initialized=False)
    return SimpleNamespace(step=step, seen=seen, group=group and dist.get_process_group_ranks(group))


@pytest.fixture(scope="module")
def runs(split):
    """The three ranks without the plugin and with it, and mcore-bridge's own single stage."""
    stock, mended = (on_ranks(3, watched_step, split("qwen3.5-moe", plugin)) for plugin in (False, True))
    single = on_one_rank(watched_step, split("qwen3.5-moe", False).single_stage())
    return SimpleNamespace(stock=stock, mended=mended, single=single)


def test_head_runs_on_its_stage(runs):
    assert "head" not in runs.stock[1].seen
    torch.testing.assert_close(runs.mended[1].seen["head"], runs.single.seen["head"])


def test_loss_stage_adds_the_mtp_loss(runs):
    assert runs.stock[2].step.losses.keys() == {"lm"}
    assert not any(gradient.any() for name, gradient in runs.stock[1].step.gradients if name.startswith("mtp."))
    assert runs.mended[2].step.losses == pytest.approx(runs.single.step.losses)


def test_embedding_group_is_the_ranks_with_a_copy(runs):
    def gradient(rank, name):
        return dict(rank.step.gradients)[name]

    assert [rank.group for rank in runs.stock] == [[0, 2], None, [0, 2]]
    assert torch.equal(gradient(runs.stock[0], EMBEDDING), gradient(runs.stock[2], "output_layer.weight"))
    assert [rank.group for rank in runs.mended] == [[0, 1], [0, 1], None]
    assert torch.equal(gradient(runs.mended[0], EMBEDDING), gradient(runs.mended[1], EMBEDDING))


def test_head_needs_none_of_the_labels_that_only_the_last_stage_gets(runs):
    assert [rank.seen["labels"] is not None for rank in runs.mended] == [False, False, True]
    bridged.assert_same_step([rank.step for rank in runs.mended], [runs.single.step])


def test_head_output_takes_the_place_of_the_embeddings_at_the_boundary(runs):
    def second_half(rank):
        return rank.seen["sent"].chunk(2)[1]

    assert torch.equal(second_half(runs.stock[1]), runs.stock[0].seen["embeddings"])
    assert torch.equal(second_half(runs.mended[0]), runs.mended[0].seen["embeddings"])
    assert torch.equal(second_half(runs.mended[1]), runs.mended[1].seen["head"])


def start_without_a_function_that_the_plugin_wraps(case):
    from swift.megatron.trainers.base import BaseMegatronTrainer

    del BaseMegatronTrainer._initialize_embedding
    start_swift(case)


def test_unknown_ms_swift_is_refused_as_the_plugin_loads(checkpoint):
    with pytest.raises(RankError, match="UserError: .* this ms-swift: BaseMegatronTrainer._initialize_embedding is"):
        on_one_rank(start_without_a_function_that_the_plugin_wraps, Case(checkpoint("qwen3-next")))
