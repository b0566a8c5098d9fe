"""A model provider for slime: `--custom-model-provider-path provider.provide`. See docs/library.md.

slime's `--hf-checkpoint` names the model. Its layout must end in `mL`, since slime sums gradients with Megatron's own
`finalize_model_grads`.
"""

import functools
from typing import Any

from megatron.training import get_args
from torch import nn

from mcore_qwen35 import Bridge, UserError

# The fields of TransformerConfig that are taken from slime's flags of the same names. Add any others that you set.
FIELDS = (
    "sequence_parallel",
    "calculate_per_token_loss",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
)


@functools.cache
def bridge() -> Bridge:
    args = get_args()
    if args.allgather_cp:
        raise UserError("--allgather-cp slices a sequence otherwise than Megatron does. Remove it.")
    return Bridge.from_pretrained(
        args.hf_checkpoint,
        dtype=args.params_dtype,
        pipeline_model_parallel_layout=args.pipeline_model_parallel_layout,
        mtp_num_layers=1 if args.enable_mtp_training else 0,
        mtp_loss_scaling_factor=args.mtp_loss_scaling_factor,
        mtp_detach=True,  # In slime, the head's loss trains only the head.
        variable_seq_lengths=True,
        **{name: getattr(args, name) for name in FIELDS},
    )


def translate(chunk: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """slime passes the tokens again as `mtp_kwargs`, and a `loss_mask` that it has already shifted."""
    kwargs = {name: value for name, value in kwargs.items() if name != "mtp_kwargs"}
    return args, kwargs | {"loss_mask_is_shifted": True}


def provide(pre_process: bool = True, post_process: bool = True, vp_stage: int | None = None) -> nn.Module:
    chunk = bridge().provider(pre_process, post_process, vp_stage)
    bridge().load_weights([chunk])
    chunk.register_forward_pre_hook(translate, with_kwargs=True)
    return chunk
