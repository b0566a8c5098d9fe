"""Makes the buffers for `tp_comm_overlap`, which Megatron-Core leaves to its caller."""

import contextlib
import sys

from megatron.core.transformer import TransformerConfig

from mcore_qwen35.trainer.config.run import Run


def start_userbuffers(run: Run, config: TransformerConfig) -> None:
    """All ranks call it once, before the first forward pass."""
    from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

    modes = [UserBufferQuantizationMode.FP8] if config.fp8 else []
    modes += [UserBufferQuantizationMode.NONE] if not config.fp8 or config.first_last_layers_bf16 else []
    tokens = run.config.data.seq_length * run.sizes.micro_batch // run.sizes.cp
    dgrads = {name: {"method": "ring_exchange"} for name in ("qkv_dgrad", "fc1_dgrad")}
    with contextlib.redirect_stdout(sys.stderr):
        initialize_ub(
            [tokens, config.hidden_size],
            run.sizes.tp,
            quantization_modes=modes,
            ub_cfgs=dgrads if config.tp_comm_overlap_rs_dgrad else None,
            bootstrap_backend=config.tp_comm_bootstrap_backend,
        )
