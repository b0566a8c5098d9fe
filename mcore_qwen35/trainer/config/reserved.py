"""The fields of Megatron's configs that `megatron:`, `optimizer:` and `ddp:` may not set, each with the reason."""

from fnmatch import fnmatchcase

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.refused import why_refused, why_unread
from mcore_qwen35.trainer.config.schema import ParallelSection, RunConfig

_LAYOUT = "parallel.pipeline_model_parallel_layout"
_RIGHT_KEY = {
    **{key: f"parallel.{key}" for key in ParallelSection.model_fields},
    "virtual_pipeline_model_parallel_size": _LAYOUT,
    "num_layers_in_*_pipeline_stage": _LAYOUT,
    "account_for_*_in_pipeline_split": _LAYOUT,
    "mtp_standalone": _LAYOUT,
    "mtp_num_layers": "mtp.num_steps",
    "mtp_use_repeated_layer": "mtp.num_steps",
    "mtp_loss_scaling_factor": "mtp.loss_scaling_factor",
    "transformer_impl": "model.backend",
    **dict.fromkeys(("bf16", "fp16", "params_dtype", "pipeline_dtype"), "model.dtype"),
}
_ELSEWHERE = {
    "optimizer.learning_rate": "optimizer.lr",
    "megatron.use_distributed_optimizer": "optimizer.use_distributed_optimizer",
    "megatron.overlap_grad_reduce": "ddp.overlap_grad_reduce",
    "megatron.overlap_param_gather": "ddp.overlap_param_gather",
}


def passthrough(config: RunConfig) -> dict[str, dict[str, object]]:
    """Returns the keys that go to Megatron's configs as they are, by section."""
    return {"megatron": config.megatron, "optimizer": config.optimizer.model_extra or {}, "ddp": config.ddp}


def check_reserved(config: RunConfig) -> None:
    """Refuses a key for Megatron that one of our keys decides, or that can't work here."""
    for section, values in passthrough(config).items():
        for key in values:
            right_key = _ELSEWHERE.get(f"{section}.{key}")
            if right_key:
                raise UserError(f"Unknown key {section}.{key}. Did you mean {right_key}?")
            for pattern, right_key in _RIGHT_KEY.items():
                if fnmatchcase(key, pattern):
                    raise UserError(f"{section}.{key} is set by {right_key}. Use that key instead.")
            reason = why_refused(section, key)
            if reason:
                raise UserError(f"{section}.{key} {reason}. Remove it.")


def unread_keys(config: RunConfig) -> list[str]:
    """Returns a warning for each key that is accepted and does nothing."""
    warnings = []
    for section, values in passthrough(config).items():
        for key in values:
            reason = why_unread(section, key)
            if reason:
                warnings.append(f"warning: {section}.{key} has no effect: it {reason}.")
    return warnings
