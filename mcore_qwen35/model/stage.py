"""One stage of the pipeline: the part of the model that its `StagePlan` gives it."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from mcore_qwen35.config.run import Run
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.layout.placement import EMBEDDING, HIDDEN, IMAGE_EMBEDDINGS, OUTPUT, mtp_hiddens
from mcore_qwen35.model import relay
from mcore_qwen35.model.attention import rotary_angles
from mcore_qwen35.model.dflash import DFlash
from mcore_qwen35.model.dflash_blocks import run_blocks
from mcore_qwen35.model.head import OutputLayer
from mcore_qwen35.model.inputs import Inputs
from mcore_qwen35.model.mtp import prepare_for_steps, run_mtp
from mcore_qwen35.model.objective import Objective, Tally
from mcore_qwen35.model.parameters import mark_parameters
from mcore_qwen35.model.specs import ModelSpec
from mcore_qwen35.model.vision import build_tower, embed_images
from mcore_qwen35.runtime.versions import keep_padding_mask


class _Decoder(TransformerBlock):
    def has_final_layernorm_in_this_stage(self) -> bool:
        return self.submodules.layer_norm is not None


class _ZeroGradient(torch.autograd.Function):
    """Not `detach`: Megatron's overlapped reduction waits for a gradient of the embedding's copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


class Stage(MegatronModule):
    """A model chunk for Megatron's schedules, with the parameter names of its GPTModel."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: TransformerConfig, run: Run, spec: ModelSpec, plan: StagePlan, groups: Any) -> None:
        super().__init__(config)
        model = self.architecture = run.architecture
        self.plan, self.copies = plan, run.placement.copies_on(plan)
        self.frozen_trunk, self.detaches_mtp = run.placement.frozen_trunk, run.config.mtp.detach
        self.pg_collection, self.tp_group, self.vp_stage = groups, groups.tp, plan.vp_stage
        self.pre_process, self.post_process = plan.embeds_input, plan.has_loss
        self._received: Tensor | None = None
        where = {"pg_collection": groups, "vp_stage": plan.vp_stage}
        if plan.has_vision and run.vision:
            self.vision = build_tower(run.vision, config)
        if plan.has_embedding:
            self.embedding = LanguageModelEmbedding(config, model.vocab_size, 0, "none", tp_group=groups.tp)
        self.decoder = _Decoder(config, spec.decoder_block(plan), **where)
        for layer in self.decoder.layers:
            keep_padding_mask(layer)
        if plan.has_mtp:
            self.mtp = MultiTokenPredictionBlock(config, spec.mtp_block(plan, config), **where)
            if run.placement.mtp_steps > 1:
                prepare_for_steps(self.mtp, run.placement.mtp_steps)
        if plan.has_dflash and run.dflash:
            self.dflash = DFlash(run.dflash, config)
        if plan.projects:
            self.output_layer = OutputLayer(config, model.vocab_size, groups.tp, plan.has_output_weight)
            self.objective = Objective(run, self.output_layer, groups.cp)
        mark_parameters(self, config, self.copies)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(run.config.train.trainable.mode_of(name) == "full")
        self.adapters = nn.ModuleList()

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        (self._received,) = received
        if self._received is not None and not self.plan.returns_gradient:
            # The schedule sends back whatever is here, and the stage before waits for something.
            self._received.grad = self._received.new_zeros(()).expand_as(self._received)
            self._received = self._received.detach()

    def hidden_states(self, inputs: Inputs) -> dict[str, Tensor]:
        """What the stage received, with what it adds or replaces."""
        plan = self.plan
        states, self._received = relay.unpack(plan.receives, self._received, inputs.image_length), None
        angles = rotary_angles(self.architecture, inputs.positions)
        with torch.no_grad() if self.frozen_trunk else nullcontext(), relay.tapping(self.decoder.layers, plan, states):
            if plan.embeds_input:
                states |= self._embed(inputs)
            if plan.layers or plan.has_final_norm:
                states[HIDDEN] = self.decoder(
                    states[HIDDEN],
                    attention_mask=inputs.padding,  # see keep_padding_mask
                    rotary_pos_emb=angles,
                    packed_seq_params=inputs.packing,
                    padding_mask=inputs.padding,
                )
        if plan.has_mtp:
            ahead = self.embedding(inputs.next_tokens, None)
            if inputs.images:
                # Only the first step's: when the head is served, a later one reads a drafted token.
                ahead = inputs.images.ahead.put(ahead, states[IMAGE_EMBEDDINGS].flatten(0, 1))
            read = states[HIDDEN], ahead
            hidden, embeddings = map(_ZeroGradient.apply, read) if self.detaches_mtp else read
            steps = range(len(inputs.drafts))
            later = [rotary_angles(self.architecture, inputs.positions + step) for step in steps[1:]]
            drafted = run_mtp(self.mtp.layers[0], hidden, embeddings, [angles, *later], inputs, self.tp_group)
            states |= zip(mtp_hiddens(len(steps)), drafted, strict=True)
        return states

    def _embed(self, inputs: Inputs) -> dict[str, Tensor]:
        states = {HIDDEN: self.embedding(inputs.tokens, None)}
        if images := inputs.images:
            rows = embed_images(self.vision, [patches.result() for patches in images.patches], images.grids)
            states[HIDDEN] = images.own.put(states[HIDDEN], rows.index_select(0, images.own.sources))
            states[IMAGE_EMBEDDINGS] = rows.index_select(0, images.ahead.sources).unflatten(
                0, (inputs.image_length, len(inputs.tokens))
            )
        if not (self.frozen_trunk or states[HIDDEN].requires_grad):
            # Behind a frozen embedding, a recomputed layer would get no backward pass.
            states[HIDDEN] = states[HIDDEN].detach().requires_grad_()
        return states

    def drafts(self, states: dict[str, Tensor], inputs: Inputs) -> list[Tensor]:
        """The drafter's outputs, if their loss is this stage's."""
        if not (self.plan.has_dflash and inputs.blocks):
            return [states[name] for name in mtp_hiddens(len(inputs.drafts)) if self.plan.has_mtp_loss]
        splitting = [self.tp_group] * self.config.sequence_parallel + [self.pg_collection.cp]
        return [run_blocks(self.dflash, states, self.embedding(inputs.blocks.tokens, None), inputs.blocks, splitting)]

    def forward(self, inputs: Inputs, tally: Tally) -> Tensor:
        """What to send on; on the loss stage, the objective. The stage's losses are added to `tally`."""
        plan, states = self.plan, self.hidden_states(inputs)
        drafted = self.drafts(states, inputs)
        if plan.has_loss:
            return self.objective.on_last_stage(states[HIDDEN], drafted, self.output_weight, inputs, tally)
        sent = relay.pack(plan.sends, states)
        if drafted:
            return self.objective.on_mtp_stage(sent, states[HIDDEN], drafted, self.output_weight, inputs, tally)
        return sent

    @property
    def output_weight(self) -> Tensor:
        return self.get_parameter(OUTPUT if self.plan.has_output_weight else EMBEDDING)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """Every copy of a replicated tensor has the original's key, so a checkpoint holds it once."""
        metadata = {"dp_cp_group": self.pg_collection.dp_cp, **(metadata or {})}
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for name, (key, number) in self.copies.items():
            shard = state[prefix + name]
            shard.key, shard.replica_id = prefix + key, (number, *shard.replica_id[1:])
        return state
