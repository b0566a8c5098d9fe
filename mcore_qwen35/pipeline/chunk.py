"""A model chunk: the part of the model that one stage of the layout holds.

`ModelChunk` reads in the order of a forward pass:

1. `preprocess` embeds the tokens, or unpacks what the stage before sent, or takes stored hidden states.
2. `run_layers` runs the stage's decoder layers.
3. `run_drafter` runs the MTP head, or the drafter in its place, if this stage holds it.
4. `_finish` computes the losses (`objective.py`), or packs the tensor for the next stage (`relay.py`).

A stage skips whatever it doesn't hold, so one with only the MTP head is no special case. The steps pass nothing on but
named tensors, which lets a schedule run them as nodes of its own (`schedule_plan.py`).
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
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
from mcore_qwen35.model.router_replay import choose_again_in_backward, choosing
from mcore_qwen35.model.specs import ModelSpec
from mcore_qwen35.model.value_head import ValueHead
from mcore_qwen35.model.vision.inputs import put_images
from mcore_qwen35.model.vision.tower import build_tower
from mcore_qwen35.pipeline import relay
from mcore_qwen35.pipeline.gpt_arguments import GptArguments, Returns
from mcore_qwen35.pipeline.gpt_forward import prepare_gpt_forward
from mcore_qwen35.pipeline.objective import LossAccumulator, Objective
from mcore_qwen35.pipeline.replicas import weight_for_stock_sum
from mcore_qwen35.weights.lora.sharded import sharded_factor
from mcore_qwen35.weights.masters import require_reloaded
from mcore_qwen35.weights.shards import ShardedParameter

if TYPE_CHECKING:
    from megatron.core.pipeline_parallel.utils import AbstractSchedulePlan

    from mcore_qwen35.model.drafters.dflash.module import DFlash


class ModelChunk(MegatronModule):
    """A chunk for Megatron's schedules, with the forward and the parameter names of its `GPTModel`.

    `Bridge.get_model` builds the chunks of a rank.

    Args:
        config: Megatron's config for the whole model.
        architecture: The whole model's shape.
        placement: Which stage holds what, for all stages.
        plan: What this stage holds, receives and sends.
        spec: The whole model's layer specs, of which this stage builds its slice.
        groups: This rank's process groups.
        drafter: What the layout's `m` holds. Every stage is given it, and only the stage with `m` builds its module.
        vision: The vision tower's shape, in a run with images.
    """

    model_type = ModelType.encoder_or_decoder

    # Every chunk has a `decoder`, though it may have no layer. Each of these exists only on the stages that hold it.
    vision: nn.Module  # if plan.has_vision
    embedding: LanguageModelEmbedding  # if plan.has_embedding: the original, or a copy for the drafter or tied logits
    mtp: MultiTokenPredictionBlock  # if plan.has_mtp
    dflash: "DFlash"  # if plan.has_drafter, and the drafter is DFlash
    output_layer: OutputLayer  # if plan.projects
    objective: Objective  # if plan.projects
    value_head: ValueHead  # if plan.has_value_head

    def __init__(
        self,
        config: TransformerConfig,
        architecture: Architecture,
        placement: Placement,
        plan: StagePlan,
        spec: ModelSpec,
        groups: ProcessGroupCollection,
        drafter: Drafter | None = None,
        vision: Vision | None = None,
    ) -> None:
        super().__init__(config)
        self.architecture = architecture
        self.placement = placement
        self.plan = plan
        self.spec = spec
        self.drafter = drafter

        # Megatron reads these, as it does of a `GPTModel`.
        self.pg_collection = groups
        self.tp_group = groups.tp
        self.vp_stage = plan.vp_stage
        self.pre_process = plan.embeds_input
        self.post_process = plan.has_loss
        self.share_embeddings_and_output_weights = placement.tied_embeddings

        # For each parameter that other stages hold too: the original's name, and this copy's number. See `replicas.py`.
        self.copies = placement.copies_on(plan)
        self.replica_groups: Mapping[str, dist.ProcessGroup] = {}
        self.copies_are_checked = False

        # The bridge keeps these, to load and export the weights.
        self.sharded_parameters: list[ShardedParameter] = []
        self.parameter_names: dict[ShardedParameter, str] = {}  # as they were built, before a host changed any
        self.stale_masters: list[Tensor] = []  # the optimizer's copies of weights that were loaded after it was made

        self.received: Tensor | None = None  # from the stage before, until `preprocess` takes it
        # The loss sums and token counts behind `Bridge.take_mtp_losses`. The LM loss's entry comes first, and stays 0.
        self.draft_totals: Tensor | None = None
        self.expert_records: list[Tensor] = []  # one for each micro-batch, until `Bridge.take_routed_experts`

        if plan.has_vision and vision:
            self.vision = build_tower(vision, config)
        if plan.has_embedding:
            self.embedding = build_embedding(config, architecture.padded_vocab_size(groups.tp.size()), groups.tp)
        self.decoder = _Decoder(config, spec.decoder_block(plan), pg_collection=groups, vp_stage=plan.vp_stage)
        if plan.has_drafter and drafter:
            drafter_module = drafter.build(self)
            self.add_module(drafter.name, drafter_module)
            if plan.standalone_drafter:
                adopt(drafter_module, config)
        if plan.projects:
            self.output_layer = OutputLayer(config, architecture, groups.tp, plan.has_output_weight)
            self.objective = Objective(self.output_layer, groups.cp, drafter, placement.frozen_trunk)
        if plan.has_value_head:
            self.value_head = ValueHead(config)
        mark_parameters(self, config, self.copies)
        self.adapters = nn.ModuleList()  # LoRA's, once they are attached

    def set_input_tensor(self, received: Tensor | list[Tensor | None] | None) -> None:
        """Takes what the stage before sent. Megatron's schedule calls it before each `forward`."""
        if isinstance(received, list):
            (received,) = received
        if received is not None and not self.plan.returns_gradient:
            # The schedule sends back whatever is here, and the stage before waits for something.
            received.grad = received.new_zeros(()).expand_as(received)
            received = received.detach()
        self.received = received

    def forward(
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
        returns: Returns | None = None,
        temperature: float | Tensor | None = None,
        routed_experts: Tensor | None = None,
        record_experts: bool = False,
        loss_mask_is_shifted: bool = False,
        mtp_num_tokens: float | None = None,
        microbatch: MicroBatch | None = None,
        accumulator: LossAccumulator | None = None,
        **unsupported: Any,
    ) -> Tensor:
        """Runs one micro-batch through this stage.

        Give it either `GPTModel`'s arguments, or `microbatch` and `accumulator`. The second form saves one of the four
        GEMMs with the output projection, and every wait for the device.

        Args:
            input_ids: This CP rank's [batch, seq] tokens. The first stage needs them, and so does the MTP head's.
            position_ids: Only checked: they must rise by 1 inside each document.
            attention_mask: Hugging Face's [batch, seq] or Megatron's [batch, 1, query, key]. It may mark padding on the
                right, and must otherwise be causal. It is not read beside `packed_seq_params`.
            labels: The [batch, seq] token that each position predicts, or a negative number for none.
            loss_mask: The [batch, seq] weight of each label in the MTP loss. The caller masks the LM loss itself.
            packed_seq_params: The documents of a packed row, in the `thd` format. Pass the same on every stage.
            padding_mask: [batch, seq], true for padding.
            runtime_gather_output: Whether logits cover the whole vocabulary, or only this TP rank's share of it.
            returns: What the last stage returns, if not the losses of `labels`, or without them the logits.
            temperature: For log-probabilities and entropy: a number, [batch, 1] or [batch, seq]. The default is 1.
            routed_experts: [batch, seq, decoder layers, top-k], the experts that the routers are to choose.
            record_experts: Keeps the routers' choices for `Bridge.take_routed_experts`.
            loss_mask_is_shifted: Without `labels`, whether `loss_mask` marks the positions that predict supervised
                tokens. By default it marks those tokens themselves.
            mtp_num_tokens: What each draft step's summed loss is divided by, in place of the micro-batch's own count.
            microbatch: From `Bridge.make_microbatch`, in place of all the arguments above.
            accumulator: Gives each loss's scale, and collects the sums. It goes with `microbatch`.
            unsupported: Hosts pass `GPTModel`'s other arguments too. Each must be None.

        Returns:
            On any stage but the last, the tensor for the next stage. The last stage returns the scalar objective if it
            was given `microbatch`, and otherwise what `returns` names.
        """
        if self.config.delay_wgrad_compute and torch.is_grad_enabled():
            raise UserError("With delay_wgrad_compute, only build_schedule_plan computes the weights' gradients.")
        arguments = GptArguments(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
            labels=labels,
            loss_mask=loss_mask,
            packed_seq_params=packed_seq_params,
            padding_mask=padding_mask,
            runtime_gather_output=bool(runtime_gather_output),
            returns=returns,
            temperature=temperature,
            routed_experts=routed_experts,
            record_experts=record_experts,
            loss_mask_is_shifted=loss_mask_is_shifted,
            mtp_num_tokens=mtp_num_tokens,
        )
        inputs, finish = self._read_arguments(arguments, microbatch, accumulator, unsupported)
        return finish(self.hidden_states(inputs))

    def _read_arguments(
        self,
        arguments: GptArguments,
        microbatch: MicroBatch | None,
        accumulator: LossAccumulator | None,
        unsupported: Mapping[str, Any],
    ) -> tuple[MicroBatch, Callable[[dict[str, Tensor]], Tensor]]:
        """Returns the micro-batch, and the function that makes the stage's output from its named tensors."""
        if self.stale_masters:
            require_reloaded(self.stale_masters)
        if microbatch and accumulator:
            return microbatch, partial(self._finish, microbatch, accumulator)
        if microbatch or accumulator:
            raise UserError("A chunk's forward takes microbatch and accumulator together.")
        for name, value in unsupported.items():
            if value is not None:
                raise UserError(f"A chunk's forward takes no {name}.")
        return prepare_gpt_forward(self, arguments)

    def hidden_states(self, inputs: MicroBatch) -> dict[str, Tensor]:
        """Runs all of the stage but its losses, and returns its named tensors."""
        states = self.preprocess(inputs)
        states = self.run_layers(states, inputs)
        return self.run_drafter(states, inputs)

    def preprocess(self, inputs: MicroBatch) -> dict[str, Tensor]:
        """Returns the named tensors that the stage received, or on the first stage the embeddings."""
        received = self.received
        self.received = None
        if self.config.fine_grained_activation_offloading:
            begin_chunk(self.config, self.plan.pp_rank, self.vp_stage)
        if self.plan.reads_stored_states:
            assert inputs.stored_states
            return {name: state.to(self.device, non_blocking=True) for name, state in inputs.stored_states().items()}
        if not self.plan.embeds_input:
            return relay.unpack(self.plan.receives, received, inputs.image_length)
        with self._trunk_grad_mode():
            states = {HIDDEN: self.embedding(inputs.tokens, None)}
            if inputs.images:
                states = put_images(self.vision, states[HIDDEN], inputs)
            if torch.is_grad_enabled() and not states[HIDDEN].requires_grad:
                # Behind a frozen embedding, a recomputed layer would get no backward pass.
                states[HIDDEN] = states[HIDDEN].detach().requires_grad_()
        return states

    def run_layers(self, states: dict[str, Tensor], inputs: MicroBatch) -> dict[str, Tensor]:
        """Returns `states` after the stage's decoder layers, with the layer outputs that the drafter reads added."""
        if not (self.plan.layers or self.plan.has_final_norm):
            return states
        layers = self.decoder.layers
        layers_input = states[HIDDEN]
        angles = rotary_angles(self.architecture, inputs.positions)
        with (
            self._trunk_grad_mode(),
            relay.tapping(layers, self.plan, states),
            passing_padding_mask(layers, inputs.padding),
            choosing(layers, inputs.expert_choices),
        ):
            states[HIDDEN] = self.decoder(
                layers_input,
                attention_mask=None,
                rotary_pos_emb=angles,
                packed_seq_params=inputs.packing,
                padding_mask=inputs.padding,
            )
        if inputs.expert_choices and layers_input.requires_grad and torch.is_grad_enabled():
            choose_again_in_backward(layers, inputs.expert_choices, layers_input, states[HIDDEN])
        return states

    def _trunk_grad_mode(self) -> AbstractContextManager[Any]:
        return torch.no_grad() if self.placement.frozen_trunk else nullcontext()

    def run_drafter(self, states: dict[str, Tensor], inputs: MicroBatch) -> dict[str, Tensor]:
        """Returns `states` with the drafter's outputs, if this stage holds it and the micro-batch has its steps."""
        if not (self.drafter and self.plan.has_drafter and inputs.drafts):
            return dict(states)
        drafted = self.drafter.draft(self, states, inputs)
        names = mtp_hiddens(len(drafted))
        return states | dict(zip(names, drafted, strict=True))

    def _finish(self, inputs: MicroBatch, accumulator: LossAccumulator, states: dict[str, Tensor]) -> Tensor:
        """Returns the objective on the last stage, and on any other the tensor to send."""
        drafted = self.drafts_with_loss_here(states)
        selector = self.drafter.selector(self) if self.drafter and drafted else None
        if self.plan.has_loss:
            return self.objective.on_last_stage(
                states[HIDDEN], drafted, self.output_weight, inputs, accumulator, selector
            )
        sent = relay.pack(self.plan.sends, states)
        if not drafted:
            return sent
        # Megatron's schedule takes a loss only from the last stage, so this stage's joins the backward pass of `sent`.
        return self.objective.attach_draft_losses(
            sent, states[HIDDEN], drafted, self.output_weight, inputs, accumulator, selector
        )

    def drafts_with_loss_here(self, states: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns the drafter's outputs if this stage computes their losses, and otherwise none."""
        if not (self.drafter and self.plan.has_draft_loss):
            return []
        return [states[name] for name in mtp_hiddens(self.drafter.num_steps) if name in states]

    @property
    def output_weight(self) -> Tensor:
        """Returns the output projection's matrix. With tied embeddings, that is this stage's copy of the embedding."""
        if self.plan.has_output_weight:
            return self.output_layer(None)
        if not torch.is_grad_enabled():  # The MTP head is then skipped, and nothing else here may call the embedding.
            wait_for_own_parameters(self.embedding.word_embeddings)
        return self.output_layer(self.get_parameter(EMBEDDING))

    @property
    def device(self) -> torch.device:
        return torch.device(torch.cuda.current_device())

    # The rest is what Megatron calls on a `GPTModel`.

    def build_schedule_plan(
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
        returns: Returns | None = None,
        temperature: float | Tensor | None = None,
        routed_experts: Tensor | None = None,
        record_experts: bool = False,
        loss_mask_is_shifted: bool = False,
        mtp_num_tokens: float | None = None,
        microbatch: MicroBatch | None = None,
        accumulator: LossAccumulator | None = None,
        **unsupported: Any,
    ) -> "AbstractSchedulePlan":
        """Returns the forward pass as the nodes that Megatron runs under `overlap_moe_expert_parallel_comm`.

        Args:
            input_ids, position_ids, attention_mask, labels, loss_mask, packed_seq_params, padding_mask,
                runtime_gather_output: `GPTModel`'s arguments, as in `forward`.
            returns, temperature, routed_experts, record_experts, loss_mask_is_shifted, mtp_num_tokens: As in `forward`.
            microbatch, accumulator: In place of those, as in `forward`.
            unsupported: `GPTModel`'s other arguments. Each must be None.
        """
        from mcore_qwen35.pipeline.schedule_plan import SchedulePlan

        arguments = GptArguments(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
            labels=labels,
            loss_mask=loss_mask,
            packed_seq_params=packed_seq_params,
            padding_mask=padding_mask,
            runtime_gather_output=bool(runtime_gather_output),
            returns=returns,
            temperature=temperature,
            routed_experts=routed_experts,
            record_experts=record_experts,
            loss_mask_is_shifted=loss_mask_is_shifted,
            mtp_num_tokens=mtp_num_tokens,
        )
        inputs, finish = self._read_arguments(arguments, microbatch, accumulator, unsupported)
        return SchedulePlan(self, inputs, finish)

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        return weight_for_stock_sum(self)

    def bfloat16(self) -> "ModelChunk":
        """Before megatron-core 0.20, `Float16Module` calls this, which would round GDN's fp32 parameters."""
        return self if self.config.bf16 else super().bfloat16()

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """Every copy of a replicated tensor has the original's key, so a checkpoint holds it once."""
        metadata = {"dp_cp_group": self.pg_collection.dp_cp, **(metadata or {})}
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for name, (original, copy_number) in self.copies.items():
            shard = state[prefix + name]
            shard.key = prefix + original
            shard.replica_id = (copy_number, *shard.replica_id[1:])
        for sharded, name in self.parameter_names.items():
            if name.startswith("adapters."):
                state[prefix + name] = sharded_factor(sharded, prefix)
        return state


class _Decoder(TransformerBlock):
    """Megatron's block, but its spec alone decides whether it has the final norm."""

    def has_final_layernorm_in_this_stage(self) -> bool:
        return self.submodules.layer_norm is not None
