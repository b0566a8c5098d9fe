"""`megatron:`, `optimizer:` and `ddp:` reach Megatron's configs, checked by name and type."""

import dataclasses
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

import mcore_qwen35
from harness.device import HAS_TE
from harness.ranks import on_one_rank
from harness.scenarios import make_run, parallel
from mcore_qwen35 import UserError

pytestmark = pytest.mark.versions


def settings_or_error(documents, device_type="cpu"):
    from mcore_qwen35.trainer.settings import megatron_settings

    try:
        settings = megatron_settings(make_run(*documents), device_type)
    except UserError as error:
        return str(error)
    plain = (bool, int, float, str, list, torch.dtype)
    return {
        name: {key: value for key, value in vars(getattr(settings, name)).items() if isinstance(value, plain)}
        for name in ("transformer", "optimizer", "ddp")
    }


def test_values_arrive_typed_however_they_were_spelt(base):
    changes = {
        "megatron": {
            "moe_aux_loss_coeff": "1e-3",
            "recompute_granularity": "selective",
            "recompute_modules": "moe",
            "deterministic_mode": "no",
        },
        "optimizer": {"decoupled_lr": "2e-4", "exp_avg_dtype": "fp32"},
        "ddp": {"bucket_size": "4e7", "use_distributed_optimizer": True},
    }
    made = on_one_rank(settings_or_error, [base(), changes])
    assert [made["transformer"][key] for key in changes["megatron"]] == [1e-3, "selective", ["moe"], False]
    assert [made["optimizer"][key] for key in (*changes["optimizer"], "use_distributed_optimizer")] == [
        2e-4,
        torch.float32,
        True,
    ]
    assert repr(made["ddp"]["bucket_size"]) == "40000000"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"megatron": {"moe_aux_loss_coef": 1}}, "Did you mean megatron.moe_aux_loss_coeff"),
        ({"megatron": {"lr": 1}}, "Did you mean optimizer.lr"),
        ({"optimizer": {"lr_warmup_iter": 1}}, "Did you mean optimizer.lr_warmup_iters"),
        ({"ddp": {"overlap_grad_reduce": "maybe"}}, "must be true or false"),
        ({"megatron": {"recompute_granularity": "some"}}, "one of full, selective"),
        ({"megatron": {"moe_pad_expert_input_to_capacity": True}}, "refuses the `megatron:` settings"),
        ({"megatron": {"moe_router_load_balancing_type": "seq_auxloss"}}, "it takes aux_loss, seq_aux_loss"),
        ({"megatron": {"moe_aux_loss_coeff": -1}}, "out of range"),
        ({"megatron": {"hidden_dropout": 2}}, "out of range"),
        ({"megatron": {"fp8_recipe": "mxfp8"}}, "no effect without megatron.fp8"),
        ({"megatron": {"recompute_modules": ["moe"]}}, "no effect without megatron.recompute_granularity"),
        ({"megatron": {"recompute_granularity": "full", "recompute_num_layers": 0}}, "at least 1"),
        ({"optimizer": {"optimizer_offload_fraction": 0.5}}, "no effect without optimizer.optimizer_cpu_offload"),
        ({"model": {"backend": "transformer_engine"}}, "`gpu` extra"),
        ({"megatron": {"fp8": "hybrid"}}, "megatron.fp8 needs model.backend: transformer_engine"),
        ({"megatron": {"gradient_accumulation_fusion": True}}, "build NVIDIA's apex"),
        ({"megatron": {"moe_token_dispatcher_type": "flex"}}, "flex needs a GPU"),
        ({"megatron": {"overlap_p2p_comm": True}}, "needs an interleaved layout"),
        ({"optimizer": {"use_precision_aware_optimizer": True}}, "Transformer Engine's Adam"),
        ({"optimizer": {"use_distributed_optimizer": False}, "ddp": {"use_distributed_optimizer": True}}, "disagree"),
        (parallel("Ett|tt|m|L", 2) | {"megatron": {"microbatch_group_size_per_vp_stage": 7}}, "or use 2"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
@pytest.mark.skipif(HAS_TE, reason="some of these are errors only without Transformer Engine")
def test_setting_that_cannot_work_is_named(base, changes, words):
    assert words in on_one_rank(settings_or_error, [base(), changes])


# Megatron's code for other models, for inference and for FSDP never runs here; nor do these of its modules.
NOT_RUN = re.compile(
    r"^(inference|models/(?!common)|ssm|export|post_training|distributed/fsdp|resharding|datasets|ops/norm)|config\.py$"
    r"|multi_latent|dot_product_attention|hyper_connection|fused_layer_norm|torch_norm|cuda_graphs|kitchen"
)
# These are read under a name that is put together, or that the config's own `__post_init__` copies them to.
INDIRECT = ["muon_*", "*offload*", "moe_router_padding_for_fp8", "moe_*ep_num_sms", "moe_layer_recompute"]


def accepted_and_unread():
    import megatron.core

    from mcore_qwen35.trainer.config.reserved import check_reserved, unread_keys
    from mcore_qwen35.trainer.config.schema import RunConfig
    from mcore_qwen35.trainer.megatron_config import _KINDS, _describe

    theirs, ours = Path(megatron.core.__file__).parent, Path(mcore_qwen35.__file__).parent
    files = [path for path in theirs.rglob("*.py") if not NOT_RUN.search(str(path.relative_to(theirs)))]
    text = "".join(path.read_text() for path in files)
    read = set(re.findall(r"(?:config(?:\(\))?\.|config,\s+['\"])(\w+)", text))
    for package in ("trainer", "model", "pipeline", "compat"):
        read |= {name for path in (ours / package).rglob("*.py") for name in re.findall(r'[."](\w+)', path.read_text())}
    ignored = []
    for section, kind in _KINDS.items():
        fields = (field for field in dataclasses.fields(kind) if field.init and field.name not in read)
        for name in (field.name for field in fields if "YAML can't give" not in _describe(field.type)):
            try:
                check_reserved(config := RunConfig.model_validate({"model": {"path": ""}, section: {name: 1}}))
            except UserError:
                continue
            if not unread_keys(config) and not any(fnmatchcase(name, pattern) for pattern in INDIRECT):
                ignored.append(f"{section}.{name}")
    return ignored


def test_every_accepted_key_is_read_by_code_that_runs_here_or_is_warned_of(base):
    assert not " ".join(on_one_rank(accepted_and_unread))
    (warning,) = make_run(base(), {"megatron": {"persist_layer_norm": True}}).warnings()
    assert warning.startswith("warning: megatron.persist_layer_norm has no effect")
