"""The library's face."""

import contextlib
import os
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.bridge.arguments import (
    LIBRARY_WORDS,
    config_for_host,
    in_the_librarys_words,
    read_layout,
    read_lora,
    read_rope_scaling,
    take_mtp_settings,
)
from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.bridge.exporting import Destination, Exporter
from mcore_qwen35.bridge.initial import InitialWeights, pretrained_weights, random_weights
from mcore_qwen35.compat.device import quietly, setup
from mcore_qwen35.compat.versions import gather_parameters
from mcore_qwen35.console import progress_bar
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.layout.placement import VALUE_HEAD
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.trainable import Trainable
from mcore_qwen35.model.config import apply_process_settings, backend_of
from mcore_qwen35.model.drafters.mtp.drafter import MtpDrafter
from mcore_qwen35.model.microbatch import IGNORE, HostBatch, MicroBatch
from mcore_qwen35.model.specs import ModelSpec, describe_model
from mcore_qwen35.model.vision.inputs import Image, with_images
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.pipeline.replicas import finalize_model_grads, replica_groups, unwrapped
from mcore_qwen35.pipeline.routed_experts import take_records
from mcore_qwen35.weights.export.folder import Provenance
from mcore_qwen35.weights.hf.boxes import Source
from mcore_qwen35.weights.hf.origin import random_origin
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.live import LiveWeights
from mcore_qwen35.weights.lora.attach import attach_adapters
from mcore_qwen35.weights.lora.table import adapted_layers
from mcore_qwen35.weights.masters import mark_stale
from mcore_qwen35.weights.progress import note_progress
from mcore_qwen35.weights.replaced import current_parameters
from mcore_qwen35.weights.shards import ShardedParameter, sharded_parameters
from mcore_qwen35.weights.sources.checkpoints import Origin
from mcore_qwen35.weights.sources.models import locate_model
from mcore_qwen35.weights.value_head import stored_value_head


class Bridge:
    """Builds one rank's chunks of Qwen3.5 under any pipeline layout, and moves Hugging Face weights in and out.

    Make it with `from_pretrained`, once Megatron's process groups exist. All ranks make the same calls, in one order.
    """

    finalize_model_grads = staticmethod(finalize_model_grads)

    def __init__(self, description: ModelDescription, config: TransformerConfig) -> None:
        """Takes a model that is described already, as our trainer's is. Most callers want `from_pretrained`.

        Args:
            description: The model, its layout, and which of its parts train.
            config: Megatron's settings, which must agree with the description and with Megatron's parallel state.
        """
        self.description = description
        self.config = config
        self.source = description.source
        self.architecture = description.architecture
        self.placement = description.placement
        self.drafter = description.drafter
        self.vision = description.vision
        self.trainable = description.trainable
        self.lora = description.lora
        if config.tp_comm_overlap and config.tp_comm_bulk_wgrad and self.trainable.language_model != "full":
            raise UserError(
                "With tp_comm_bulk_wgrad, Transformer Engine never sums a frozen layer's input gradient over TP. "
                "Set it to false, or train the whole language model."
            )
        self.groups = ProcessGroupCollection.use_mpu_process_groups()
        self.device = torch.device(torch.cuda.current_device())
        self._adapted = adapted_layers(
            self.source.config, self.architecture, self.placement.has_mtp, self.trainable, self.lora
        )
        self._run_id = uuid.uuid4().hex  # It tells this bridge's exports from others.
        self._source_had_weights = self.source.has_weights
        self._origin: Origin | None = None  # It is kept, so that an export's names never depend on the source's files.
        config.finalize_model_grads_func = config.finalize_model_grads_func or finalize_model_grads

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        dtype: torch.dtype = torch.bfloat16,
        pipeline_model_parallel_layout: str | Sequence[Sequence[str]] | None = None,
        backend: str = "auto",
        rope_scaling: dict[str, Any] | None = None,
        lora: Mapping[str, Any] | None = None,
        value_head: bool = False,
        **fields: Any,
    ) -> "Bridge":
        """Describes a model and lays it out. The parallel sizes come from Megatron's state.

        Only the caller's own loss moves the trunk, unless it names `mtp_loss_scaling_factor` or `moe_aux_loss_coeff`.

        Args:
            path: A Hub id, a Hugging Face folder, a PEFT adapter, one of our checkpoints, a config.json or a preset.
            dtype: bfloat16 or float32.
            pipeline_model_parallel_layout: Megatron's string or list form. The default is an even split.
            backend: `transformer_engine`, `torch`, or `auto` for the first on a GPU where it is installed.
            rope_scaling: Replaces the config's, as in `{"rope_type": "yarn", "factor": 4}`.
            lora: Freezes the trunk and trains adapters on it, as in `{"rank": 16, "alpha": 32}`.
            value_head: Makes a critic, whose last stage gives a value for each token. It has no MTP head.
            **fields: Those of Megatron's `TransformerConfig`, and `mtp_loss`, `mtp_detach` and `mtp_step_weights`.
                `mtp_num_layers` is the number of draft steps, and is 1 by default if the source has a head.
        """
        setup()
        if not parallel_state.model_parallel_is_initialized():
            raise UserError("Call Megatron's parallel_state.initialize_model_parallel before Bridge.from_pretrained.")
        with in_the_librarys_words():
            source = locate_model(os.fspath(path), key=LIBRARY_WORDS["model_path"])
            source = source.with_rope_scaling(read_rope_scaling(rope_scaling))
            architecture = read_architecture(source.config, source.name)
            if value_head and fields.setdefault("mtp_num_layers", 0):
                raise UserError("A model with a value head has no output projection for an MTP head to draft with.")
            mtp = take_mtp_settings(source, fields)
            drafter = MtpDrafter(mtp) if mtp.num_steps else None
            layout = read_layout(pipeline_model_parallel_layout, architecture, mtp.num_steps > 0)
            description = ModelDescription.of(
                source,
                architecture,
                layout,
                drafter=drafter,
                trainable=None if lora is None else Trainable(language_model="lora"),
                lora=None if lora is None else read_lora(lora, source, architecture),
                value_head=value_head,
            )
            config = config_for_host(architecture, description.placement, dtype, backend, fields)
        config.mtp_loss_scaling_factor = mtp.loss_scaling_factor
        return cls(description, config)

    def get_model(self) -> list[ModelChunk]:
        """Returns this rank's chunks, not yet wrapped in DDP. Their weights are NaN until they are loaded."""
        return [self.provider(vp_stage=plan.vp_stage) for plan in self.placement.stages_of(self.groups.pp.rank())]

    def provider(
        self, pre_process: bool | None = None, post_process: bool | None = None, vp_stage: int | None = None, **_: Any
    ) -> ModelChunk:
        """Returns one chunk, for a host that calls a model provider. The layout says what the chunk holds.

        Args:
            pre_process: Whether the host expects the first stage. If given, it must agree with the layout.
            post_process: Whether it expects the last stage, likewise.
            vp_stage: Which of this rank's chunks, in an interleaved layout.
        """
        plans = {plan.vp_stage or 0: plan for plan in self.placement.stages_of(self.groups.pp.rank())}
        plan = plans.get(vp_stage or 0) if vp_stage is not None or len(plans) == 1 else None
        if not plan or pre_process not in (None, plan.embeds_input) or post_process not in (None, plan.has_loss):
            raise UserError(
                f'On pipeline rank {self.groups.pp.rank()}, the layout "{self.placement.layout}" has no chunk with '
                f"{pre_process=}, {post_process=} and {vp_stage=}."
            )
        chunk = self.build_chunk(plan)
        chunk.replica_groups = self._replica_groups
        for parameter in chunk.parameters():
            parameter.data.fill_(torch.nan)
        if self.drafter and self.drafter.detach:
            _clip_head_apart(chunk.sharded_parameters)
        return chunk

    @cached_property
    def _replica_groups(self) -> dict[str, dist.ProcessGroup]:
        return replica_groups(self.placement)

    def build_chunk(self, plan: StagePlan, spec: ModelSpec | None = None) -> ModelChunk:
        """Builds any one stage, uninitialised and with no collective, for measuring or inspecting it.

        Args:
            plan: The stage, from `placement.stages`.
            spec: The whole model's layer specs. By default, those of this bridge's backend.
        """
        apply_process_settings(self.config)
        spec = spec or describe_model(self.architecture, backend_of(self.config))
        with quietly():
            chunk = ModelChunk(
                self.config, self.architecture, self.placement, plan, spec, self.groups, self.drafter, self.vision
            ).to(self.device)
        for name, parameter in chunk.named_parameters():
            parameter.requires_grad_(self.trainable.mode_of(name) == "full")
        own = sharded_parameters(chunk)
        chunk.sharded_parameters = own + attach_adapters(chunk, own, self._adapted, self.lora)
        names = {parameter: name for name, parameter in chunk.named_parameters()}
        chunk.parameter_names = {sharded: names[sharded.parameter] for sharded in chunk.sharded_parameters}
        return chunk

    def make_microbatch(
        self,
        tokens: Tensor,
        labels: Tensor,
        lengths: Sequence[Sequence[int]],
        *,
        packed: bool,
        weights: Tensor | None = None,
        images: Sequence[Sequence[Image]] | None = None,
        first_sample: int = 0,
        seed: int = 0,
    ) -> MicroBatch:
        """Returns this rank's share of a micro-batch, for a chunk's `microbatch` argument.

        Args:
            tokens: The whole [batch, seq] ids, on the host.
            labels: Their [batch, seq] labels, unshifted, with -100 for context.
            lengths: The lengths of each row's documents. Padding follows them.
            packed: Whether the rows are joined into one sequence of documents that never see each other.
            weights: A [batch, seq] factor on each label's losses.
            images: Each row's images.
            first_sample: The first row's number in the run. A drafter that samples seeds itself with it.
            seed: The rest of that drafter's seed.
        """
        _check_rows(tokens, labels, lengths, packed)
        if any(images or ()) and not self.vision:
            raise UserError("images were given, and the model was made without its vision tower.")
        rows, seq = tokens.shape
        spans = [length for row in lengths for length in (*row, seq - sum(row)) if length]
        real = torch.arange(seq) < torch.tensor([sum(row) for row in lengths])[:, None]
        shape = (1 if packed else rows, -1)
        tokens = tokens.reshape(shape)
        labels = labels.reshape(shape)
        host = HostBatch(
            tokens,
            labels,
            real.reshape(shape),
            spans,
            packed,
            self.config.sequence_parallel,
            self.groups,
            self.device,
            samples=range(first_sample, first_sample + rows),
            seed=seed,
        )
        # A token's target is the next label, unless that lies in another document.
        host = replace(host, labels=labels.roll(-1, 1).where(host.has_ahead(1), IGNORE))
        if weights is not None:
            host = replace(host, weights=weights.float().reshape(tokens.shape).roll(-1, 1))
        inputs = host.microbatch(*self.drafter.prepare(host) if self.drafter else ())
        if not self.vision:
            return inputs
        dtype = self.config.params_dtype if self.groups.pp.rank() == 0 else None
        return with_images(inputs, host, images or [()] * rows, self.placement.has_mtp, dtype)

    def take_mtp_losses(self, chunks: Sequence[nn.Module]) -> list[float]:
        """Returns each draft step's mean loss over all ranks' backward passes since the last call."""
        totals = torch.zeros(2, 1 + self.placement.mtp_steps, dtype=torch.float64, device=self.device)
        for chunk in unwrapped(chunks):
            if chunk.draft_totals is not None:
                totals = totals + chunk.draft_totals
                chunk.draft_totals = None
        dist.all_reduce(totals)
        loss_sums, token_counts = totals
        means = (loss_sums / token_counts).nan_to_num().tolist()
        return means[1:]  # The first entry is the LM loss's.

    def take_routed_experts(self, chunks: Sequence[nn.Module]) -> list[Tensor]:
        """Returns what the routers chose in each micro-batch that ran with `record_experts` since the last call.

        Each is int16 on the host, in the shape that `routed_experts` takes, and is the same on all stages.
        """
        return take_records(unwrapped(chunks))

    @contextlib.contextmanager
    def adapters_disabled(self, chunks: Sequence[nn.Module]) -> Iterator[None]:
        """In the block, the chunks compute without LoRA. That is the reference model of an RL run."""
        adapters = [adapter for chunk in unwrapped(chunks) for adapter in chunk.adapters]
        for adapter in adapters:
            vars(adapter).update(is_enabled=False)
        try:
            yield
        finally:
            for adapter in adapters:
                vars(adapter).update(is_enabled=True)

    def random_weights(self, seed: int = 1234) -> Source:
        """Returns new weights for `load_weights`. They depend on the seed, and on no layout or parallel size."""
        std = self.config.init_method_std
        embedding_std = self.config.embedding_init_method_std
        return random_weights(
            self.source, self.architecture, self._adapted, self.vision, self.drafter, seed, std, embedding_std
        )

    def load_weights(self, chunks: Sequence[nn.Module], weights: Source | None = None) -> None:
        """Fills the chunks' parameters. Call it before the optimizer is made.

        Args:
            chunks: This rank's, bare or wrapped.
            weights: What to load, such as `random_weights()`. By default, the source's weights.
        """
        parameters = _parameters_of(chunks)
        with in_the_librarys_words(), contextlib.ExitStack() as opened:
            source = weights or opened.enter_context(contextlib.closing(self._pretrained(self.placement.has_mtp)))
            total = sum(held.parameter.numel() for held in parameters)
            advance = opened.enter_context(progress_bar("Loading weights", total))
            for held in parameters:
                held.load(source)
                advance(held.parameter.numel())
                note_progress()  # Random weights are read from no file.
        for chunk in unwrapped(chunks):
            chunk.stale_masters = mark_stale(chunk.parameters())

    def export_weights(
        self, chunks: Sequence[nn.Module], *, split_experts: bool = False, from_source: Collection[str] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the live weights under the source's Hugging Face names, each whole on every rank, one at a time.

        Args:
            chunks: All of this rank's, bare or wrapped.
            split_experts: Gives each expert its own tensors, where the source may stack all of a layer's.
            from_source: Any of `mtp` and `vision`. Where the model doesn't hold that part, the source's follows.
        """
        if not set(from_source) <= {"mtp", "vision"}:
            raise UserError(f'from_source is {from_source!r}; it must be a list of "mtp", "vision" or both.')
        exporter = self._exporter(chunks)
        if self._origin is None:
            self._first_weights().close()
        assert self._origin
        yield from exporter.tensors(self._origin.model_copy(update={"fused_experts": []} if split_experts else {}))
        if from_source:
            yield from exporter.source_tensors(self._origin, from_source)

    def save_weights(
        self, chunks: Sequence[nn.Module], path: str | os.PathLike[str], *, overwrite: bool = False
    ) -> None:
        """Writes the live weights as a Hugging Face folder with the source's names and dtypes. Only rank 0 writes.

        Args:
            chunks: All of this rank's, bare or wrapped.
            path: The folder. What this bridge saved there before is replaced.
            overwrite: Replaces any other export there too. By default, that is renamed.
        """
        exporter = self._exporter(chunks)
        with contextlib.closing(self._first_weights()) as first:
            exporter.save_model(first, self._destination(path, overwrite))

    def export_adapter(self, chunks: Sequence[nn.Module]) -> Iterator[tuple[str, Tensor]]:
        """Yields LoRA's factors under PEFT's names, as `export_weights` yields the merged weights."""
        self._require_lora()
        yield from self._exporter(chunks).adapter_tensors(self.config.params_dtype)

    def save_adapter(
        self, chunks: Sequence[nn.Module], path: str | os.PathLike[str], *, overwrite: bool = False
    ) -> None:
        """Writes a PEFT adapter, with the whole MTP head beside it. The arguments are those of `save_weights`."""
        self._require_lora()
        exporter = self._exporter(chunks)
        with contextlib.closing(self._first_weights()) as first:
            exporter.save_adapter(first, self.config.params_dtype, self._destination(path, overwrite))

    def _require_lora(self) -> None:
        if self.trainable.language_model != "lora":
            raise UserError("This model has no adapters. Pass `lora` to from_pretrained.")

    def _destination(self, path: str | os.PathLike[str], overwrite: bool) -> Destination:
        return Destination(
            Path(path), Provenance(iteration=0, run=self._run_id), "replace" if overwrite else "set_aside"
        )

    def _exporter(self, chunks: Sequence[nn.Module]) -> Exporter:
        given = sorted(chunk.plan.index for chunk in unwrapped(chunks))
        own = [plan.index for plan in self.placement.stages_of(self.groups.pp.rank())]
        if given != own:
            raise UserError("Pass all of this rank's chunks, since their weights are gathered together.")
        for chunk in chunks:
            gather_parameters(chunk)
        live = LiveWeights(lambda: _parameters_of(chunks), self.device)
        return Exporter(self.description, self._adapted, live, self.device)

    def _pretrained(self, loads_head: bool) -> InitialWeights:
        with in_the_librarys_words():
            weights = pretrained_weights(
                self.source,
                self.architecture,
                mtp=self.placement.has_mtp,
                vision=self.vision,
                random=self.random_weights(),
                random_head=not loads_head,
                adapted=self._adapted,
                lora_scale=self.lora.scale,
            )
        self._origin = weights.origin
        if not self.placement.value_head:
            return weights
        folder = self.source.adapter or weights.origin.folder
        value_head = stored_value_head(folder, self.architecture.hidden_size) or self.random_weights()
        return replace(weights, others={**weights.others, VALUE_HEAD.removesuffix("weight"): value_head})

    def _first_weights(self) -> InitialWeights:
        """Opens the source for its tensor names and dtypes, and for the tensors that the model doesn't hold."""
        if self._source_had_weights:
            return self._pretrained(loads_head=False)
        dtype = str(self.config.params_dtype).removeprefix("torch.")
        random = self.random_weights()
        self._origin = random_origin(self.source.config, self.architecture, dtype, bool(self.vision))
        return InitialWeights(random, random, random, self._origin, False)


def _clip_head_apart(parameters: Sequence[ShardedParameter]) -> None:
    """Gives the head a gradient norm of its own, so that it can't change how the trunk's gradient is clipped."""
    for held in parameters:
        if held.shards[0].key.startswith(MTP_PREFIX):
            vars(held.parameter).update(grad_norm_group="mtp")


def _parameters_of(chunks: Sequence[nn.Module]) -> list[ShardedParameter]:
    return [held for chunk in unwrapped(chunks) for held in current_parameters(chunk, chunk.parameter_names)]


def _check_rows(tokens: Tensor, labels: Tensor, lengths: Sequence[Sequence[int]], packed: bool) -> None:
    if tokens.dim() != 2 or labels.shape != tokens.shape or len(lengths) != len(tokens):
        raise UserError(
            f"tokens is {list(tokens.shape)}, labels is {list(labels.shape)} and lengths has {len(lengths)} rows. "
            "The first two must be [batch, seq], and lengths must have a list for each row."
        )
    for number, row in enumerate(lengths):
        if min(row, default=0) < 0 or sum(row) > tokens.shape[1]:
            raise UserError(f"lengths[{number}] is {list(row)}, which doesn't fit a row of {tokens.shape[1]} tokens.")
        if not packed and len([length for length in row if length]) > 1:
            raise UserError(f"lengths[{number}] has several documents, which only packed=True keeps apart.")
