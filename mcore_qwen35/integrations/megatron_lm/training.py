"""The model provider, the data and the forward step that Megatron-LM's `pretrain` is given."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import flatten_batch_for_packed_sequences
from megatron.training import get_args, inprocess_restart, pretrain
from megatron.training.arguments import core_transformer_config_from_args, parse_and_validate_args
from megatron.training.checkpointing import checkpoint_exists
from torch import Tensor

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.compat.megatron_lm import build_datasets, start_run_config, use_the_wheels_dataset_helpers
from mcore_qwen35.integrations.megatron_lm.flags import Flags, read_flags
from mcore_qwen35.integrations.optimizers import check_host_optimizer
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.pipeline.gpt_arguments import context_parallel_order

Report = dict[str, Tensor]  # for each loss that Megatron-LM is to log: a sum, and the count to divide it by


def train(words: Sequence[str]) -> None:
    """Runs Megatron-LM's trainer with these flags."""
    flags = read_flags(words)
    sys.argv[1:] = flags.words
    args = parse_and_validate_args(flags.add_to)
    has_bf16_gradients = args.bf16 and not args.accumulate_allreduce_grads_in_fp32
    check_host_optimizer(args.optimizer, args.use_precision_aware_optimizer, has_bf16_gradients)
    use_the_wheels_dataset_helpers()
    job = _Job(flags)
    run, store = inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
    run(
        start_run_config(args),
        _datasets,
        ModelType.encoder_or_decoder,
        job.forward_step,
        model_provider=job.provide_chunk,
        store=store,
    )


def _datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    """Every rank reads the data itself. Then each stage knows a packed row's documents, with no broadcast."""
    return build_datasets(sample_counts, is_built_here=lambda: True)


vars(_datasets).update(is_distributed=True)  # Megatron-LM would otherwise call it on the first TP rank alone.


class _Job:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._last_report: Report = {}

    @cached_property
    def _bridge(self) -> Bridge:
        """It is first asked for once Megatron-LM has made the process groups."""
        args = get_args()
        their_config = core_transformer_config_from_args(args)
        fields = {name: getattr(their_config, name) for name in self._flags.field_names}
        bridge = Bridge.from_pretrained(
            args.hf_model,
            dtype=args.params_dtype,
            pipeline_model_parallel_layout=args.pipeline_model_parallel_layout,
            backend="torch" if args.transformer_impl == "local" else args.transformer_impl,
            mtp_num_layers=self._flags.draft_steps,
            mtp_loss_scaling_factor=args.mtp_loss_scaling_factor,
            mtp_detach=args.mtp_detach_heads,
            **fields,
        )
        # Megatron deep-copies its config, and would copy a bound method's object with it.
        bridge.config.finalize_model_grads_func = lambda *args, **kwargs: self._finish_step(*args, **kwargs)
        return bridge

    def provide_chunk(self, pre_process: bool, post_process: bool, vp_stage: int | None = None, **_: Any) -> ModelChunk:
        """Returns a chunk with its first weights. Where Megatron-LM will load a checkpoint, none are read."""
        args = get_args()
        if not vp_stage:
            vars(self).pop("_bridge", None)  # An in-process restart has made new process groups.
        bridge = self._bridge
        chunk = bridge.provider(pre_process, post_process, vp_stage)
        if not (checkpoint_exists(args.load) or checkpoint_exists(args.pretrained_checkpoint)):
            bridge.load_weights([chunk], bridge.random_weights(args.seed) if args.random_weights else None)
        return chunk

    def forward_step(
        self, batches: Iterator[dict[str, Tensor]], model: Any, return_schedule_plan: bool = False
    ) -> tuple[Any, Callable[[Tensor], tuple[Tensor, Tensor, Report]]]:
        batch = flatten_batch_for_packed_sequences(next(batches))
        lengths = [batch["tokens"].shape[1]]
        packing = None
        if batch.get("cu_seqlens") is not None:
            bounds = batch["cu_seqlens"][0]
            lengths = [end - start for start, end in pairwise(bounds.tolist())]
            packing = PackedSeqParams("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
        cp_group = parallel_state.get_context_parallel_group()
        own = context_parallel_order(lengths, cp_group.size())[cp_group.rank()]
        # The chunk reads its integer inputs on the host, so they stay there.
        loss_mask = batch["loss_mask"][:, own]
        labels = batch["labels"][:, own].masked_fill(loss_mask == 0, -100)
        forward = model.build_schedule_plan if return_schedule_plan else model
        output = forward(batch["tokens"][:, own], labels=labels, loss_mask=loss_mask, packed_seq_params=packing)
        return output, partial(self._loss, loss_mask)

    def _loss(self, loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, Report]:
        loss_mask = loss_mask.to(losses.device, non_blocking=True)
        total = (losses * loss_mask).sum()
        num_tokens = loss_mask.sum()
        if get_args().check_for_nan_in_loss_and_grad:
            get_rerun_state_machine().validate_result(
                total, lambda loss: not loss.isfinite(), "The loss is NaN or infinite", tolerance=0.0, fatal=True
            )
        report = {"lm loss": torch.stack([total.detach(), num_tokens])}
        if torch.is_grad_enabled():
            # The head's losses are computed in the backward passes, so `_finish_step` fills these in.
            for step in range(1, self._flags.draft_steps + 1):
                report[f"mtp_{step} loss"] = total.new_zeros(2)
            self._last_report = report
        return total, num_tokens.int(), report

    def _finish_step(self, model: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        """Megatron's schedule calls it after the last backward pass, before Megatron-LM adds up the reports."""
        self._bridge.finalize_model_grads(model, *args, **kwargs)
        if not self._flags.draft_steps:
            return
        means = self._bridge.take_mtp_losses(model)
        if self._last_report:
            for step, mean in enumerate(means, start=1):
                self._last_report[f"mtp_{step} loss"].copy_(torch.tensor([mean, 1.0]))
