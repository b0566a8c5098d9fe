"""The example provider, called as slime's `get_batch` and `train_one_step` call a model."""

import runpy
import sys
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from harness import host, tiny
from harness.adam import ReferenceRun
from harness.compare import assert_close
from harness.ranks import on_ranks

GENERATOR = torch.Generator().manual_seed(0)
SAMPLES = [torch.randint(tiny.VOCABULARY, (length,), generator=GENERATOR) for length in (9, 14)]
# One entry for each token of the response. A tool's output in it has 0.
RESPONSE_MASKS = [torch.tensor([1, 1, 0, 1]), torch.tensor([1, 0, 0, 1, 1, 1, 0, 1])]
ROOMS = [12, 16, 4]  # Under CP, slime pads each sample, and then adds a document of padding.


def shifted_mask(sample, response_mask):
    return F.pad(response_mask, (len(sample) - len(response_mask) - 1, 1))


def packed(rows):
    padded = [F.pad(row, (0, room - len(row))) for row, room in zip([*rows, rows[0][:0]], ROOMS, strict=True)]
    return host.own_slice(torch.cat(padded)[None], ROOMS)


def step(folder):
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.packed_seq_params import PackedSeqParams

    host.start_megatron(pp=2, cp=2)
    flags = SimpleNamespace(
        hf_checkpoint=folder,
        params_dtype=torch.float32,
        pipeline_model_parallel_layout="Etttt|mL",
        enable_mtp_training=True,
        mtp_loss_scaling_factor=0.2,
        allgather_cp=False,
        sequence_parallel=False,
        calculate_per_token_loss=False,
        **dict.fromkeys(("recompute_granularity", "recompute_method", "recompute_num_layers")),
    )
    sys.modules["megatron.training"] = SimpleNamespace(get_args=lambda: flags)
    example = runpy.run_path(str(host.EXAMPLES / "slime" / "provider.py"))
    is_first = parallel_state.get_pipeline_model_parallel_rank() == 0
    chunks = [example["provide"](pre_process=is_first, post_process=not is_first, vp_stage=None)]
    bridge = example["bridge"]()
    bridge.config.finalize_model_grads_func = finalize_model_grads
    bounds = torch.tensor([0, *accumulate(ROOMS)], dtype=torch.int32)

    def forward_step(_, model):
        tokens = packed(SAMPLES)
        logits = model(
            input_ids=tokens,
            position_ids=None,
            attention_mask=None,
            labels=None,
            packed_seq_params=PackedSeqParams("thd", bounds, bounds),
            loss_mask=packed(list(map(shifted_mask, SAMPLES, RESPONSE_MASKS))),
            mtp_kwargs={"mtp_labels": tokens},
        )
        return logits, lambda output: (0 * output.sum(), {})

    host.run_schedule(bridge, chunks, [None], forward_step, 1)
    return bridge.take_mtp_losses(chunks), host.gradients_of(bridge, chunks)


def test_the_head_learns_the_responses_tokens_and_nothing_reaches_the_trunk(model_folder):
    (loss,), gradients = on_ranks(4, step, model_folder())[0]
    reference = ReferenceRun()
    losses = []
    for sample, response_mask in zip(SAMPLES, RESPONSE_MASKS, strict=True):
        of_response = reference.head_losses(sample, sample.roll(-1), detach=True)[-1 - len(response_mask) : -1]
        losses.append(of_response[response_mask == 1])
    expected = torch.cat(losses).mean()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    (0.2 * expected).backward()
    head = {f"mtp.{name}": parameter.grad for name, parameter in reference.model.mtp.named_parameters()}
    assert_close({name: gradients.pop(name) for name in head}, head)
    assert not any(gradient.any() for gradient in gradients.values())
