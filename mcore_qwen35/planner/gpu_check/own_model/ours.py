"""On a worker: runs the stages of `E|t|t|...|m|L` one after another, so that only one is in memory at a time."""

import contextlib
import gc
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mcore_qwen35.compat.device import start_device
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.layout.placement import HIDDEN, MTP_HIDDEN
from mcore_qwen35.trainer.config.loading import validate_config
from mcore_qwen35.trainer.config.run import Run, resolve_run


def output_file(folder: Path, stage: int) -> Path:
    """It holds `states`: the [rows, seq, hidden] that the stage made."""
    return folder / f"{stage}.safetensors"


def run_task(model: str, layout: str, dtype: str, rows: list[list[int]], folder: str) -> list[float]:
    """Writes each stage's `output_file`, and returns the LM loss and, if the layout has the head, its loss."""
    device = start_device()
    from mcore_qwen35.bridge.bridge import Bridge
    from mcore_qwen35.pipeline.objective import LossAccumulator
    from mcore_qwen35.trainer.checkpoint.start import initial_weights
    from mcore_qwen35.trainer.groups import pretend_to_be
    from mcore_qwen35.trainer.megatron_config import attention_kernel_of
    from mcore_qwen35.trainer.settings import megatron_settings

    tokens = torch.tensor(rows)
    batch, seq = tokens.shape
    run = _run_of(model, layout, dtype, batch, seq)
    config = megatron_settings(run, device.type).transformer
    attention_kernel_of(run, config, device)
    loss_count = 2 if run.placement.has_mtp else 1
    sums = torch.zeros(loss_count, dtype=torch.float64, device=device)
    accumulator = LossAccumulator([1.0] * loss_count, sums)
    relayed = None
    weights = initial_weights(run, config.init_method_std, config.embedding_init_method_std)
    with contextlib.closing(weights), torch.no_grad():
        for stage in run.placement.stages:
            with pretend_to_be(run, stage.pp_rank):
                bridge = Bridge(run.description, config)
                chunk = bridge.build_chunk(stage).eval()
                bridge.load_weights([chunk], weights)
                inputs = bridge.make_microbatch(tokens, tokens, [[seq]] * batch, packed=run.config.data.packing)
                chunk.set_input_tensor([relayed])
                relayed = chunk(microbatch=inputs, accumulator=accumulator)
            del chunk
            gc.collect()
            if not stage.has_loss:
                states = _states_made(stage, relayed).reshape(batch, seq, -1)
                save_file({"states": states.cpu().contiguous()}, output_file(Path(folder), stage.index))
    # The LM loss has a target for all of a row's tokens but the first, and the head's for all but two.
    return [total / (batch * (seq - 1 - number)) for number, total in enumerate(sums.tolist())]


def _run_of(model: str, layout: str, dtype: str, batch: int, seq: int) -> Run:
    config = {
        "model": {"path": model, "dtype": dtype},
        "parallel": {"pipeline_model_parallel_layout": layout},
        "mtp": {"num_steps": 1 if "m" in layout else 0},
        # In bf16 it packs, as training does. No fused attention takes fp32, and the unfused one may not take packs.
        "data": {"seq_length": seq, "packing": dtype == "bfloat16"},
        "train": {"micro_batch_size": batch, "global_batch_size": batch},
    }
    return resolve_run(validate_config(config))


def _states_made(stage: StagePlan, relayed: Tensor) -> Tensor:
    """Returns [batch, seq, hidden], where a pack is a batch of one."""
    from mcore_qwen35.pipeline import relay

    states = relay.unpack(stage.sends, relayed)
    return states[MTP_HIDDEN if stage.has_mtp else HIDDEN].transpose(0, 1)
