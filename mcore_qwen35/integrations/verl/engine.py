"""verl's Megatron engine with our model in it. The optimizer, offload, micro-batching and losses stay verl's."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.megatron_utils import load_megatron_model_to_gpu, wrap_model_chunks_with_layerwise_aware_ddp
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine import EngineRegistry, MegatronEngineWithLMHead

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.bridge.head_lookup import has_head
from mcore_qwen35.errors import UserError
from mcore_qwen35.integrations.optimizers import check_host_optimizer
from mcore_qwen35.integrations.verl import STRATEGY, batches
from mcore_qwen35.integrations.verl.arguments import bridge_arguments, trains_head
from mcore_qwen35.integrations.verl.checkpoints import HuggingFaceExport
from mcore_qwen35.model.microbatch import IGNORE
from mcore_qwen35.model.router_replay import OWN_CHOICE
from mcore_qwen35.pipeline.replicas import unwrapped

_FP8_TOKENS = 128  # An FP8 GEMM needs a multiple of this many rows on each rank.
_LOWEST_TEMPERATURE = 1e-8  # verl's stand-in for the 0 of greedy sampling
_SAMPLE_NUMBER = "mcore_qwen35_sample"
# What a batch may ask for that needs whole logits.
_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk")


def _setting(batch: Any, name: str, default: Any = None) -> Any:
    return tensordict_utils.get_non_tensor_data(batch, name, default)


@EngineRegistry.register(model_type="value_model", backend=STRATEGY)
@EngineRegistry.register(model_type="language_model", backend=STRATEGY)
class Engine(MegatronEngineWithLMHead):
    """An actor, a reference or a critic. The arguments are verl's configs."""

    def __init__(self, model_config: Any, engine_config: Any, optimizer_config: Any, checkpoint_config: Any) -> None:
        self._arguments = bridge_arguments(model_config, engine_config, optimizer_config)
        self._trains_head = trains_head(model_config, engine_config)
        self._syncs_head = model_config.mtp.enable
        self._replay_mode = engine_config.router_replay.mode
        # verl's engine would patch Megatron's router and MTP layer for these two, and ours needs neither patch.
        # The rollout shares the model's config, so the changes go into copies.
        model_config = copy.copy(model_config)
        model_config.mtp = dataclasses.replace(model_config.mtp, enable=False)
        engine_config = copy.copy(engine_config)
        vars(engine_config).update(router_replay=dataclasses.replace(engine_config.router_replay, mode="disabled"))
        super().__init__(model_config, engine_config, optimizer_config, checkpoint_config)

    # Building. `initialize` calls the other four.

    def initialize(self) -> None:
        super().initialize()
        if not self.engine_config.forward_only:
            # Every rank then writes its own shards, exactly. An `hf_model` is written by one rank, beside those.
            self.checkpoint_mananager.use_dist_checkpointing = True

    def _build_tf_config(self) -> None:
        self._bridge = Bridge.from_pretrained(self.model_config.local_path, **self._arguments)
        is_actor = not (self.engine_config.forward_only or self._bridge.placement.value_head)
        if is_actor and self._syncs_head and not (self._trains_head or has_head(self._bridge.source)):
            raise UserError("mtp.enable is set, and the model has no MTP head. Turn it off, or set mtp.enable_train.")
        # The rest of verl's engine reads these.
        self.tf_config = self._bridge.config
        self.param_dtype = self.tf_config.params_dtype
        self.is_value_model = self._bridge.placement.value_head
        self.share_embeddings_and_output_weights = self._bridge.placement.tied_embeddings
        self.bridge = HuggingFaceExport(self._bridge)
        self.provider = None
        self.peft_cls = None

    def _build_megatron_module(self) -> list[Any]:
        chunks = self._bridge.get_model()
        self._bridge.load_weights(chunks)
        if self.engine_config.forward_only:
            return chunks
        ddp_settings = self._resolve_override_ddp_config()
        optimizer = vars(self.optimizer_config) | dict(self.optimizer_config.override_optimizer_config or {})
        has_bf16_gradients = self.tf_config.bf16 and not ddp_settings["grad_reduce_in_fp32"]
        check_host_optimizer(optimizer["optimizer"], optimizer["use_precision_aware_optimizer"], has_bf16_gradients)
        return wrap_model_chunks_with_layerwise_aware_ddp(
            chunks,
            self.tf_config,
            use_distributed_optimizer=self.engine_config.use_distributed_optimizer,
            use_layer_wise_distributed_optimizer=False,
            override_ddp_config=ddp_settings,
        )

    def _maybe_enable_fused_kernels(self) -> None:
        """The output projection is always fused with the log-probabilities."""

    def _build_optimizer(self) -> Any:
        # verl 0.9.1 doesn't pass `betas` on to Megatron.
        beta1, beta2 = self.optimizer_config.betas
        overrides = {
            "adam_beta1": beta1,
            "adam_beta2": beta2,
            **(self.optimizer_config.override_optimizer_config or {}),
        }
        self.optimizer_config: Any = dataclasses.replace(self.optimizer_config, override_optimizer_config=overrides)
        optimizer = super()._build_optimizer()
        self.tf_config.finalize_model_grads_func = self._bridge.finalize_model_grads  # verl has just set Megatron's.
        return optimizer

    # A pass over a batch.

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        for name in _NEED_LOGITS:
            if _setting(data, name):
                raise UserError(f"The mcore_qwen35 engine doesn't support {name}, which needs whole logits.")
        uses_replay = self._replay_mode != "disabled" and _setting(data, "enable_routing_replay", False)
        records = uses_replay and forward_only and self._replay_mode == "R2" and data.get("routed_experts") is None
        tensordict_utils.assign_non_tensor(
            data, enable_routing_replay=False, records_experts=records, replays_experts=uses_replay and not records
        )
        self._recorded: list[tuple[batches.SampleLayout, list[int]]] = []  # with each micro-batch's sample numbers
        if records:
            data[_SAMPLE_NUMBER] = torch.arange(len(data))  # verl may reorder the samples among micro-batches.
        output = super().forward_backward_batch(data, loss_function, forward_only)
        tensordict_utils.assign_non_tensor(data, enable_routing_replay=uses_replay)
        if records:
            del data[_SAMPLE_NUMBER]
            self._add_recorded_experts(output)
        if self._trains_head and not forward_only:
            losses = self._bridge.take_mtp_losses(self.module)
            if output:
                for step, loss in enumerate(losses, start=1):
                    output["metrics"][f"mtp_losses/mtp_{step}_loss"] = [loss]
        return output

    def forward_step(
        self, batch_iter: Iterator[Any], model: Any, logits_processor_func: Any, postprocess_micro_batch_func: Any
    ) -> tuple[Any, Callable[..., Any]]:
        batch = next(batch_iter)
        processed = extract_multi_modal_inputs(batch.get("multi_modal_inputs", []))
        if any(name.startswith("pixel_values") for name in processed):
            raise UserError("The mcore_qwen35 engine takes text only, and this batch has images or videos.")
        tokens = batches.rows_of(batch["input_ids"])
        layout = self._layout_of(batch, [len(row) for row in tokens])
        arguments = self._routing_arguments(batch, layout)
        if not self.is_value_model:
            arguments |= self._policy_arguments(batch, tokens, layout)
        output = model(
            layout.spread(tokens, 0), packed_seq_params=layout.packing, padding_mask=layout.padding_mask, **arguments
        )
        if not unwrapped([model])[0].post_process:
            return output, postprocess_micro_batch_func
        if arguments["record_experts"]:
            self._recorded.append((layout, batch[_SAMPLE_NUMBER].tolist()))
        if self.is_value_model:
            results = {"values": output}
        elif arguments["returns"] == "log_probs":
            results = {"log_probs": output}
        else:
            results = {"log_probs": output[0], "entropy": output[1]}
        nested = {name: layout.collect(values) for name, values in results.items()}
        return nested, partial(postprocess_micro_batch_func, data=batch.to(self._bridge.device))

    def _layout_of(self, batch: Any, lengths: list[int]) -> batches.SampleLayout:
        config = self.tf_config
        cp = config.context_parallel_size
        multiple = config.tensor_model_parallel_size * (2 * cp if cp > 1 else 1)
        if config.fp8:
            multiple *= _FP8_TOKENS
        packed = self.engine_config.use_remove_padding
        if packed and self.engine_config.pad_to_length:
            multiple = math.lcm(multiple, self.engine_config.pad_to_length_bucket)
        cp_group = parallel_state.get_context_parallel_group()
        return batches.SampleLayout(lengths, packed, cp_group, multiple, _setting(batch, "forced_max_seqlen") or 0)

    def _routing_arguments(self, batch: Any, layout: batches.SampleLayout) -> dict[str, Any]:
        arguments = {"record_experts": _setting(batch, "records_experts")}
        if _setting(batch, "replays_experts"):
            experts = batches.replayed_experts(batch, layout.lengths, from_rollout=self._replay_mode == "R3")
            arguments["routed_experts"] = layout.spread(experts, OWN_CHOICE)
        return arguments

    def _policy_arguments(self, batch: Any, tokens: list[Tensor], layout: batches.SampleLayout) -> dict[str, Any]:
        temperatures = torch.as_tensor(batch["temperature"]).to("cpu", torch.float32).expand(len(tokens))
        of_tokens = temperatures.clamp(min=_LOWEST_TEMPERATURE).repeat_interleave(torch.tensor(layout.lengths))
        arguments = {
            "labels": layout.spread(batches.next_tokens(tokens), IGNORE),
            "temperature": layout.spread([of_tokens], 1.0),
            "returns": "log_probs_and_entropy" if _setting(batch, "calculate_entropy") else "log_probs",
        }
        if self._trains_head and torch.is_grad_enabled():
            arguments["loss_mask"] = layout.spread(batches.supervised_labels(batch, layout.lengths), 0.0)
            # This makes the head's loss a mean over the whole batch, as verl's own losses are.
            if self.tf_config.calculate_per_token_loss:
                later_divisor = _setting(batch, "routed_num_tokens")
            else:
                later_divisor = _setting(batch, "num_micro_batch") * _setting(batch, "dp_size")
            arguments["mtp_num_tokens"] = _setting(batch, "batch_num_tokens") / later_divisor
        return arguments

    def _add_recorded_experts(self, output: dict[str, Any]) -> None:
        """Every stage gives its layers' choices, and the last returns them with the log-probabilities."""
        records = self._bridge.take_routed_experts(self.module)
        if not output:
            return
        by_sample: dict[int, Tensor] = {}
        for record, (layout, numbers) in zip(records, self._recorded, strict=True):
            nested = layout.collect(record.to(self._bridge.device, torch.int32))
            by_sample.update(zip(numbers, batches.rows_of(nested), strict=True))
        rows = [by_sample[number].to(torch.int16) for number in sorted(by_sample)]
        output["model_output"]["routed_experts"] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)

    # The weights, for the rollout.

    def get_per_tensor_param(self, **_: Any) -> tuple[Iterator[tuple[str, Tensor]], None]:
        """Returns whole tensors under Hugging Face's names, with `mtp.*` if MTP is enabled, and adapters merged in."""
        if self._bridge.trainable.has_adapters and not self.model_config.lora.get("merge"):
            raise UserError("Set lora.merge to true. This engine sends the rollout merged weights, not adapters.")
        load_megatron_model_to_gpu(self.module, load_grad=False)
        # A rollout engine that starts from dummy weights has only what it is sent.
        from_source = ("vision", "mtp") if self._syncs_head else ("vision",)
        return self._bridge.export_weights(self.module, from_source=from_source), None

    def get_per_tensor_param_shard(self, **_: Any) -> Any:
        raise UserError("The mcore_qwen35 engine doesn't support the delta_sharded checkpoint engine. Choose another.")

    def disable_adapter(self) -> AbstractContextManager[None]:
        return self._bridge.adapters_disabled(self.module)
