"""The loader: a stage is a slice of one description, and the MTP head's spec never depends on the stage."""

import random

import pytest

from harness.ranks import on_one_rank
from harness.scenarios import make_run, parallel
from harness.tiny import ATTENTION, GDN, text_config, write_checkpoint
from mcore_qwen35 import Layout

BACKENDS = [pytest.param("torch", marks=pytest.mark.versions), pytest.param("transformer_engine", marks=pytest.mark.te)]
MIXERS = {GDN: "GatedDeltaNet", ATTENTION: "GatedAttention"}


def outline(value):
    """A spec as plain values, so that two can be compared."""
    import dataclasses
    import functools

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: outline(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, functools.partial):
        return outline(value.func), {name: outline(argument) for name, argument in value.keywords.items()}
    return getattr(value, "__name__", repr(value))


def describe(document, backend):
    """The whole model's specs, each stage's, and what Megatron's builder makes for the head."""
    from megatron.core import parallel_state

    from mcore_qwen35.compat.versions import layer_inside_mtp
    from mcore_qwen35.model.specs import describe_model
    from mcore_qwen35.trainer.megatron_config import transformer_config

    run = make_run(document)
    config, spec = transformer_config(run, backend, "cpu"), describe_model(run.architecture, backend)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(config.virtual_pipeline_model_parallel_size)
    sliced, heads, norms = [], [], 0
    for stage in run.placement.stages:
        parallel_state.set_pipeline_model_parallel_rank(stage.pp_rank)
        block = spec.decoder_block(stage)
        assert config.pipeline_model_parallel_layout.get_layer_id_list(vp_stage=stage.vp_stage) == list(stage.layers)
        sliced, norms = sliced + block.layer_specs, norms + (block.layer_norm is not None)
        if head := spec.mtp_block(stage):
            heads += [layer_inside_mtp(layer) for layer in head.layer_specs]
    assert norms == 1
    assert len({id(layer) for layer in sliced}) == len(sliced)
    return [[outline(layer) for layer in layers] for layers in (spec.layers, sliced, heads)]


def describe_all(documents, backend):
    return [describe(document, backend) for document in documents]


def random_layout(generator, layers):
    pp = generator.randint(2, 5)
    count = pp * generator.randint(1, 3)
    head = generator.randrange(count - pp, count)
    places = [generator.randint(0, head) for _ in range(layers)]
    stages = ("t" * places.count(index) + "m" * (index == head) for index in range(count))
    return parallel(str(Layout.parse(f"E{'|'.join(stages)}L", pp)), pp)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(4))
def test_slices_of_any_layout_make_up_the_global_list_and_the_head_is_the_same(tmp_path, seed, backend):
    generator = random.Random(seed)
    layers = [*generator.choices([GDN, ATTENTION], k=generator.randint(3, 11)), GDN if seed % 2 else ATTENTION]
    layers[0] = ATTENTION
    model = {"model": {"path": str(write_checkpoint(tmp_path, text_config(moe=seed < 2, layers=layers), {}))}}
    documents = [model, *(model | random_layout(generator, len(layers)) for _ in range(50))]
    (whole, _, _), *others = on_one_rank(describe_all, documents, backend)
    assert [layer["submodules"]["self_attention"]["module"] for layer in whole] == [MIXERS[kind] for kind in layers]
    last_attention = next(layer for layer, kind in zip(whole[::-1], layers[::-1], strict=True) if kind == ATTENTION)
    for described, sliced, heads in others:
        assert described == sliced == whole
        assert heads == [last_attention]


def ask_upstream_and_us(document):
    """Both are asked for the head of its stage. Upstream is given that stage's own layers, as its callers do."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec_for_backend

    from mcore_qwen35.compat.versions import layer_inside_mtp
    from mcore_qwen35.model.specs import describe_model
    from mcore_qwen35.trainer.megatron_config import transformer_config

    def mixer(block):
        return layer_inside_mtp(block.layer_specs[0]).submodules.self_attention.module.__name__

    run = make_run(document)
    config, spec = transformer_config(run, "torch", "cpu"), describe_model(run.architecture, "torch")
    stage = next(stage for stage in run.placement.stages if stage.has_mtp)
    parallel_state.set_pipeline_model_parallel_rank(stage.pp_rank)
    try:
        upstream = mixer(get_gpt_mtp_block_spec_for_backend(config, spec.decoder_block(stage), spec.provider))
    except IndexError:
        upstream = "IndexError"
    return upstream, mixer(spec.mtp_block(stage))


@pytest.mark.versions
@pytest.mark.parametrize("layout", ["Ett|tt|mL", "Ett|tt|m|L"])
def test_upstream_fails_on_a_stage_with_no_decoder_layer_where_we_succeed(base, layout):
    assert on_one_rank(ask_upstream_and_us, base() | parallel(layout)) == ("IndexError", "GatedAttention")


@pytest.mark.versions
def test_upstream_gives_the_head_a_gdn_layer_where_the_stage_ends_on_one(base):
    document = base(layers=(GDN, ATTENTION, GDN, GDN)) | parallel("Ett|ttmL")
    assert on_one_rank(ask_upstream_and_us, document) == ("GatedDeltaNet", "GatedAttention")
