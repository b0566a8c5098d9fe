"""A model chunk: the part of the model that one stage of the layout holds."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from mcore_qwen35.compat.offload import begin_chunk
from mcore_qwen35.compat.versions import passing_padding_mask, wait_for_own_parameters
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Placement, StagePlan
from mcore_qwen35.layout.placement import EMBEDDING, HIDDEN, mtp_hiddens
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.vision import Vision
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.model.embedding import build_embedding
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.model.output_layer import OutputLayer
from mcore_qwen35.model.parameters import adopt, mark_parameters
from mcore_qwen35.model.rope import rotary_angles
from mcore_qwen35.model.specs import ModelSpec
from mcore_qwen35.model.vision.inputs import put_images
from mcore_qwen35.model.vision.tower import build_tower
from mcore_qwen35.pipeline import relay
from mcore_qwen35.pipeline.gpt_arguments import GptArguments, require_causal
from mcore_qwen35.pipeline.gpt_forward import as_gpt
from mcore_qwen35.pipeline.objective import LossAccumulator, Objective
from mcore_qwen35.pipeline.replicas import weight_for_stock_sum
from mcore_qwen35.weights.masters import require_reloaded
from mcore_qwen35.weights.shards import ShardedParameter


class _Decoder(TransformerBlock):
    def has_final_layernorm_in_this_stage(self) -> bool:
        return self.submodules.layer_norm is not None


class ModelChunk(MegatronModule):
    """A chunk for Megatron's schedules, with the forward and the parameter names of its `GPTModel`.

    A forward pass is `preprocess`, `run_layers`, `run_drafter`, and then the losses or the relay. These steps pass
    nothing on but named tensors, so a schedule can run them as nodes of its own.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        config: TransformerConfig,
        architecture: Architecture,
        placement: Placement,
        plan: StagePlan,
        spec: ModelSpec,
        groups: Any,
        drafter: Drafter | None = None,
        vision: Vision | None = None,
    ) -> None:
        super().__init__(config)
        self.architecture, self.placement, self.plan, self.spec = architecture, placement, plan, spec
        self.drafter, self.copies = drafter, placement.copies_on(plan)
        self.pg_collection, self.tp_group, self.vp_stage = groups, groups.tp, plan.vp_stage
        self.pre_process, self.post_process = plan.embeds_input, plan.has_loss
        self.share_embeddings_and_output_weights = placement.tied_embeddings
        self.replica_groups: Mapping[str, dist.ProcessGroup] = {}
        self.copies_are_checked = False
        self.sharded_parameters: list[ShardedParameter] = []
        self.parameter_names: dict[ShardedParameter, str] = {}  # as they were built, before a host changed any
        self.stale_masters: list[Tensor] = []  # the optimizer's copies of weights that were loaded after it was made
        # The loss sums and token counts behind `Bridge.take_mtp_losses`. The LM loss's entry comes first, and stays 0.
        self.draft_totals: Tensor | None = None
        self.received: Tensor | None = None
        if plan.has_vision and vision:
            self.vision = build_tower(vision, config)
        if plan.has_embedding:
            self.embedding = build_embedding(config, architecture.padded_vocab_size(groups.tp.size()), groups.tp)
        self.decoder = _Decoder(config, spec.decoder_block(plan), pg_collection=groups, vp_stage=plan.vp_stage)
        if plan.has_drafter and drafter:
            self.add_module(drafter.name, module := drafter.build(self))
            if plan.standalone_drafter:
                adopt(module, config)
        if plan.projects:
            self.output_layer = OutputLayer(config, architecture, groups.tp, plan.has_output_weight)
            self.objective = Objective(self.output_layer, groups.cp, drafter, placement.frozen_trunk)
        mark_parameters(self, config, self.copies)
        self.adapters = nn.ModuleList()

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        """Returns the tensor for the next stage. The last stage returns [batch, seq] losses, or without labels logits.

        It takes `GPTModel`'s arguments, which `_read_arguments` lists. Given a `microbatch` from
        `Bridge.make_microbatch` and an `accumulator` instead, the last stage returns the scalar objective. That saves
        one of the four products with the output projection, and all waits for the device.
        """
        if self.config.delay_wgrad_compute and torch.is_grad_enabled():
            raise UserError("With delay_wgrad_compute, only build_schedule_plan computes the weights' gradients.")
        inputs, finish = self._read_arguments(*arguments, **named)
        return finish(self.hidden_states(inputs))

    def build_schedule_plan(self, *arguments: Any, **named: Any) -> Any:
        """Returns that forward pass as the nodes that Megatron runs under `overlap_moe_expert_parallel_comm`."""
        from mcore_qwen35.pipeline.schedule_plan import SchedulePlan

        return SchedulePlan(self, *self._read_arguments(*arguments, **named))

    def _read_arguments(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        *,
        padding_mask: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        microbatch: MicroBatch | None = None,
        accumulator: LossAccumulator | None = None,
        **others: Any,
    ) -> tuple[MicroBatch, Callable[[dict[str, Tensor]], Tensor]]:
        """Returns the micro-batch, and the function that makes the stage's output from its named tensors."""
        if self.stale_masters:
            require_reloaded(self.stale_masters)
        if microbatch and accumulator:
            return microbatch, partial(self._finish, microbatch, accumulator)
        if microbatch or accumulator:
            raise UserError("A chunk's forward takes microbatch and accumulator together.")
        if given := [name for name, value in others.items() if value is not None]:
            raise UserError(f"A chunk's forward takes no {given[0]}.")
        if packed_seq_params is None:
            require_causal(attention_mask)
        arguments = GptArguments(
            input_ids, position_ids, attention_mask, labels, loss_mask, padding_mask, packed_seq_params
        )
        return as_gpt(self, arguments, bool(runtime_gather_output))

    def _finish(self, inputs: MicroBatch, accumulator: LossAccumulator, states: dict[str, Tensor]) -> Tensor:
        drafted = self.drafts_with_loss_here(states)
        if self.plan.has_loss:
            return self.objective.on_last_stage(states[HIDDEN], drafted, self.output_weight, inputs, accumulator)
        sent = relay.pack(self.plan.sends, states)
        if not drafted:
            return sent
        return self.objective.attach_draft_losses(
            sent, states[HIDDEN], drafted, self.output_weight, inputs, accumulator
        )

    def preprocess(self, inputs: MicroBatch) -> dict[str, Tensor]:
        """Returns the named tensors that the stage received, or on the first stage the embeddings."""
        received, self.received = self.received, None
        if self.config.fine_grained_activation_offloading:
            begin_chunk(self.config, self.plan.pp_rank, self.vp_stage)
        if not self.plan.embeds_input:
            return relay.unpack(self.plan.receives, received, inputs.image_length)
        with self._trunk_mode():
            states = {HIDDEN: self.embedding(inputs.tokens, None)}
            if inputs.images:
                states = put_images(self.vision, states[HIDDEN], inputs)
            if torch.is_grad_enabled() and not states[HIDDEN].requires_grad:
                # Behind a frozen embedding, a recomputed layer would get no backward pass.
                states[HIDDEN] = states[HIDDEN].detach().requires_grad_()
        return states

    def run_layers(self, states: dict[str, Tensor], inputs: MicroBatch) -> dict[str, Tensor]:
        """Returns `states` after the stage's decoder layers, with those of their outputs that the drafter reads."""
        if not (self.plan.layers or self.plan.has_final_norm):
            return states
        layers, angles = self.decoder.layers, rotary_angles(self.architecture, inputs.positions)
        with self._trunk_mode(), relay.tapping(layers, self.plan, states), passing_padding_mask(layers, inputs.padding):
            states[HIDDEN] = self.decoder(
                states[HIDDEN],
                attention_mask=None,
                rotary_pos_emb=angles,
                packed_seq_params=inputs.packing,
                padding_mask=inputs.padding,
            )
        return states

    def run_drafter(self, states: dict[str, Tensor], inputs: MicroBatch) -> dict[str, Tensor]:
        """Returns `states` with the drafter's outputs, if this stage holds it and the micro-batch has its steps."""
        drafts = self.plan.has_drafter and inputs.drafts
        drafted = self.drafter.draft(self, states, inputs) if self.drafter and drafts else ()
        return states | dict(zip(mtp_hiddens(len(drafted)), drafted, strict=True))

    def hidden_states(self, inputs: MicroBatch) -> dict[str, Tensor]:
        return self.run_drafter(self.run_layers(self.preprocess(inputs), inputs), inputs)

    def _trunk_mode(self) -> AbstractContextManager[Any]:
        return torch.no_grad() if self.placement.frozen_trunk else nullcontext()

    def drafts_with_loss_here(self, states: Mapping[str, Tensor]) -> list[Tensor]:
        steps = self.drafter.num_steps if self.drafter and self.plan.has_draft_loss else 0
        return [states[name] for name in mtp_hiddens(steps) if name in states]

    @property
    def device(self) -> torch.device:
        return torch.device(torch.cuda.current_device())

    @property
    def output_weight(self) -> Tensor:
        if self.plan.has_output_weight:
            return self.output_layer(None)
        if not torch.is_grad_enabled():  # The MTP head is then skipped, and nothing else here may call the embedding.
            wait_for_own_parameters(self.embedding.word_embeddings)
        return self.output_layer(self.get_parameter(EMBEDDING))

    def set_input_tensor(self, received: Tensor | list[Tensor | None] | None) -> None:
        (self.received,) = received if isinstance(received, list) else [received]
        if self.received is not None and not self.plan.returns_gradient:
            # The schedule sends back whatever is here, and the stage before waits for something.
            self.received.grad = self.received.new_zeros(()).expand_as(self.received)
            self.received = self.received.detach()

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        return weight_for_stock_sum(self)

    def bfloat16(self) -> "ModelChunk":
        """Megatron's `Float16Module` calls this, which would round the parameters that GDN keeps in fp32."""
        return self if self.config.bf16 else super().bfloat16()

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """Every copy of a replicated tensor has the original's key, so a checkpoint holds it once."""
        if len(self.adapters):
            raise UserError("Megatron's sharded state dict can't describe LoRA adapters. Use `sharded_parameters`.")
        metadata = {"dp_cp_group": self.pg_collection.dp_cp, **(metadata or {})}
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for name, (key, number) in self.copies.items():
            shard = state[prefix + name]
            shard.key, shard.replica_id = prefix + key, (number, *shard.replica_id[1:])
        return state
