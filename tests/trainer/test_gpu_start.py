"""What a run does on a GPU before its first step."""

import functools
import json
import os
import tempfile
from pathlib import Path

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics
from harness.device import TE, hide
from harness.ranks import on_one_rank
from harness.scenarios import make_run, merged, parallel, without_times
from harness.tiny import ATTENTION, GDN
from mcore_qwen35 import UserError
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.loading import validate_config

SHORT = {"data": {"valid": None, "packing": True}, "train": {"train_iters": 1, "global_batch_size": 2}}
ENGINE = {"model": {"backend": "transformer_engine", "dtype": "bfloat16"}}
EXPANDABLE, ONE_CONNECTION = (
    {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
)


@pytest.mark.parametrize(
    ("changes", "exported", "added"),
    [
        ({}, {}, EXPANDABLE),
        (parallel(tp=2), {}, EXPANDABLE | ONE_CONNECTION),
        (parallel(cp=2), {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, ONE_CONNECTION),
        (parallel(tp=2), {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, EXPANDABLE),
        (
            parallel(tp=2) | {"ddp": {"nccl_ub": True}, "megatron": {"pipeline_model_parallel_comm_backend": "ucc"}},
            {},
            {},
        ),
    ],
)
def test_cuda_environment_is_set_unless_the_user_or_a_setting_says_otherwise(
    base, monkeypatch, changes, exported, added
):
    config = validate_config(merged(base(), changes))
    monkeypatch.setattr(os, "environ", dict(exported))
    set_cuda_environment(config)
    assert os.environ == exported | added


def record_events(folder):
    """Writes down, in order, each new kind of Triton launch, each emptying of the cache, steps and saves."""
    from triton.runtime.interpreter import GridExecutor

    from mcore_qwen35.trainer import startup
    from mcore_qwen35.trainer.checkpoint import saving
    from mcore_qwen35.trainer.step import trainer

    seen = set()

    def record(event):
        with (folder / os.environ["RANK"]).open("a") as log:
            log.write(json.dumps(event) + "\n")

    def announcing(owner, name):
        function = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: record(name) or function(*args, **kwargs))

    def launch(executor, *args, run=GridExecutor.__call__, **kwargs):
        given = dict(zip(executor.arg_names, args, strict=False)) | kwargs
        kinds = {
            name: value if name in executor.constexprs else getattr(value, "dtype", None)
            for name, value in given.items()
        }
        if (kind := f"{executor.fn.__name__} {kinds}") not in seen:
            seen.add(kind)
            record("compile")
        return run(executor, *args, **kwargs)

    GridExecutor.__call__ = launch
    announcing(torch.cuda, "empty_cache"), announcing(startup, "load_optimizer")
    announcing(trainer.Trainer, "step"), announcing(saving, "pieces_on_host")


@pytest.fixture(scope="module")
def started(base, tmp_path_factory):
    """The console's text, and the events of each of two stages that have a GDN layer."""
    folder = tmp_path_factory.mktemp("events")
    model = base(layers=(GDN, GDN), linear_num_key_heads=1, linear_num_value_heads=1)
    own = {"train": {"global_batch_size": 1, "train_iters": 2}}  # the second step has another pack
    prepare = functools.partial(record_events, folder)
    result = command("train", model, SHORT, ENGINE, own, parallel("Et|tmL"), into(folder / "run"), prepare=prepare)
    return result.succeeded().err, [list(map(json.loads, (folder / rank).read_text().splitlines())) for rank in "01"]


@pytest.mark.te
@pytest.mark.fla
def test_every_stage_compiles_all_its_kernels_before_any_waits_for_another(started):
    console, events = started
    for own in events:
        assert own.count("compile") > 10
        assert "compile" not in own[own.index("step") :]
    assert console.count("Warming up: all stages compile") == 1 and "Warmed up in" in console


@pytest.mark.te
@pytest.mark.fla
def test_the_cache_is_released_after_loading_and_before_saving(started):
    for own in started[1]:
        assert own[own.index("load_optimizer") + 1] == own[own.index("pieces_on_host") - 1] == "empty_cache"


@pytest.mark.te
@pytest.mark.fla
def test_the_console_names_the_attention_kernel_and_a_triton_cache_outside_the_home_folder(started):
    assert "Attention runs on cuDNN's fused kernel" in started[0] and "expandable_segments:True" in started[0]
    assert Path(started[0].split("TRITON_CACHE_DIR=")[1].split()[0]).is_relative_to(tempfile.gettempdir())


def skip_warm_up():
    from mcore_qwen35.trainer import startup

    startup.warm_up = lambda trainer, samples: None


@pytest.mark.gpu
def test_warming_up_changes_nothing(base, tmp_path):
    stateful = {
        "model": {"backend": "auto"},
        "megatron": {"hidden_dropout": 0.1, "moe_router_load_balancing_type": "global_aux_loss"},
        "ddp": {"overlap_param_gather": True},
        "train": {"train_iters": 2},
    }
    document = merged(base(layers=(ATTENTION,)), SHORT, stateful, parallel(world=2))
    for name, prepare in (("warm", None), ("cold", skip_warm_up)):
        command("train", document, into(tmp_path / name), prepare=prepare).succeeded()
    warm, cold = (list(map(without_times, read_metrics(tmp_path / name))) for name in ("warm", "cold"))
    assert warm == cold
    assert_identical(read_checkpoint(tmp_path / "warm"), read_checkpoint(tmp_path / "cold"))


@pytest.mark.te
@pytest.mark.versions
@pytest.mark.skipif(TE < (2, 20), reason="the stand-in for the softmax takes no scale that is a host tensor")
def test_unfused_attention_is_refused_unless_it_is_asked_for(base, tmp_path):
    """cuDNN has no kernel for heads of 12."""
    document = merged(base(layers=(ATTENTION,), head_dim=12), SHORT, ENGINE, into(tmp_path))
    refused = command("train", document, prepare=functools.partial(hide, "fla"))
    refused.assert_refused("no fused or flash attention kernel", "megatron.attention_backend: unfused")
    assert "Stage" not in refused.out
    asked = command("train", document, {"megatron": {"attention_backend": "unfused"}}).succeeded()
    assert "Attention runs on Transformer Engine's unfused kernel" in asked.err


def without_cudnn_attention():
    """As on a B200 whose cuDNN is too old for packed heads of 256."""
    import transformer_engine_torch as tex

    hide("fla")
    tex.get_fused_attn_backend = lambda *_: (tex.NVTE_Fused_Attn_Backend.NVTE_No_Backend, "this cuDNN is too old")


@pytest.mark.te
def test_where_transformer_engine_has_no_fused_attention_torch_s_trains_and_the_checkpoint_is_the_same(base, tmp_path):
    document = merged(base(layers=(ATTENTION,), moe=False), SHORT, ENGINE)
    fused = command("train", document, into(tmp_path / "cudnn"), prepare=functools.partial(hide, "fla")).succeeded()
    measured = parallel("auto", pp=2)  # The profiler builds layers of its own.
    other = command("train", document, measured, into(tmp_path / "torch"), prepare=without_cudnn_attention).succeeded()
    assert "Attention runs on cuDNN" in fused.err and "Attention runs on torch's flash kernel" in other.err
    (expected,), (found,) = read_metrics(tmp_path / "cudnn"), read_metrics(tmp_path / "torch")
    for name in ("lm_loss", "mtp_loss", "grad_norm"):
        assert found[name] == pytest.approx(expected[name], rel=2**-7)
    assert read_checkpoint(tmp_path / "torch").keys() == read_checkpoint(tmp_path / "cudnn").keys()


def _settings_or_error(document, prepare):
    from mcore_qwen35.compat.device import start_device
    from mcore_qwen35.trainer.settings import megatron_settings

    if prepare:
        prepare()
    with pytest.raises(UserError) as refusal:
        megatron_settings(make_run(document), start_device.__wrapped__().type)
    return str(refusal.value)


def crowd_the_node():
    os.environ["LOCAL_WORLD_SIZE"] = "9"


FLEX = {"megatron": {"moe_token_dispatcher_type": "flex"}}


@pytest.mark.te
@pytest.mark.parametrize(
    ("changes", "prepare", "words"),
    [
        ({}, crowd_the_node, "9 ranks run on this node, which has 8 GPUs"),
        ({}, functools.partial(hide, "fla.ops.gated_delta_rule"), "chunk_gated_delta_rule can't be imported"),
        (FLEX, None, "flex needs parallel.expert_model_parallel_size above 1"),
        (FLEX | parallel(ep=2), functools.partial(hide, "deep_ep"), "flex needs DeepEP"),
        (FLEX | parallel(ep=2) | {"model": {"dtype": "float32"}}, None, "the only one that DeepEP combines"),
        ({"optimizer": {"optimizer_cpu_offload": True}}, None, "needs optimizer.use_precision_aware_optimizer"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_cannot_work_on_this_gpu_is_named(base, changes, prepare, words):
    assert words in on_one_rank(_settings_or_error, merged(base(), ENGINE, changes), prepare)
