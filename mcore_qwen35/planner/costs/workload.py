"""All that the cost of a model's part depends on. The layout plays no part in it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.trainable import LoraSection, Trainable
from mcore_qwen35.model.architecture.values import Count, Positive, Ranks, Section
from mcore_qwen35.planner.costs.options import is_measured, other_settings, read_options
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.schema import Backend, Dtype


class Rows(Section):
    """What the data's sequences are like."""

    supervised: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of tokens that the loss projects
    document_length: Positive | None = None  # how far attention looks back; None for the whole sequence


def most_imbalance(run: Run) -> float:
    """Returns the load over the mean at which the busiest EP rank has every token that it can get."""
    experts = run.architecture.experts
    return min(run.sizes.ep, experts.num_experts / experts.num_experts_per_tok) if experts else 1


def imbalance_of(run: Run) -> float:
    """Returns the busiest EP rank's load over the mean, as plans and rehearsals take it."""
    if run.config.megatron.get("moe_router_force_load_balancing"):
        return 1
    return min(run.config.cluster.expert_imbalance, most_imbalance(run))


class Workload(Section):
    """One micro-batch on one rank. A file of measured costs stores it under these names."""

    model: Architecture  # with one layer of each kind
    dtype: Dtype
    backend: Backend
    mtp_steps: Count
    mtp_loss: str
    mtp_detach: bool
    trainable: Trainable
    frozen_trunk: bool
    lora: LoraSection
    settings: dict[str, Any]  # the other keys under `megatron:` that hold while costs are measured
    packing: bool
    rows: Rows
    seq_length: Positive
    micro_batch: Positive
    tp: Ranks
    cp: Ranks
    ep: Ranks
    etp: Ranks
    sequence_parallel: bool
    fp32_gradients: bool = True
    # The rank is the busiest of its EP group, which the others wait for. Measured costs are taken to be even.
    imbalance: float = Field(1.0, exclude=True)

    @classmethod
    def of(cls, run: Run, rows: Rows) -> "Workload":
        """Returns the workload of a run whose data is like `rows`."""
        config = run.config
        sizes = run.sizes
        kinds = tuple(sorted(set(run.architecture.layer_types)))
        measured = {f"megatron.{key}" for key in config.megatron if is_measured(key)}
        return cls(
            model=run.architecture.model_copy(update={"layer_types": kinds}),
            dtype=config.model.dtype,
            backend=config.model.backend,
            mtp_steps=config.mtp.num_steps if run.placement.has_mtp else 0,
            mtp_loss=config.mtp.loss or "cross_entropy",
            mtp_detach=config.mtp.detach,
            trainable=config.train.trainable,
            frozen_trunk=run.placement.frozen_trunk,
            lora=config.lora,
            settings={key: value for key, value in other_settings(config).items() if key in measured},
            packing=config.data.packing,
            rows=rows,
            fp32_gradients=read_options(config).grad_reduce_in_fp32 or config.model.dtype == "float32",
            seq_length=config.data.seq_length,
            micro_batch=sizes.micro_batch,
            tp=sizes.tp,
            cp=sizes.cp,
            ep=sizes.ep,
            etp=sizes.etp,
            sequence_parallel=sizes.sequence_parallel,
            imbalance=imbalance_of(run),
        )

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def tokens(self) -> int:
        """Returns a micro-batch's tokens on one CP rank."""
        return self.seq_length * self.micro_batch // self.cp

    @property
    def own_tokens(self) -> int:
        """Returns the tokens that a rank holds between layers, and routes."""
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    @property
    def state_bytes(self) -> int:
        """Returns the bytes of one hidden state between layers."""
        return self.own_tokens * self.model.hidden_size * self.itemsize

    @property
    def context(self) -> int:
        """Returns the length of the documents within which tokens attend."""
        if self.packing and self.rows.document_length:
            return min(self.rows.document_length, self.seq_length)
        return self.seq_length

    @property
    def table_size(self) -> int:
        """Returns the elements of the embedding or the output projection on one rank."""
        return self.model.vocab_size // self.tp * self.model.hidden_size

    @property
    def lm_head_is_trainable(self) -> bool:
        return self.trainable.language_model == "full"

    @property
    def routed_tokens(self) -> float:
        """Returns the tokens that this rank's experts get, a token once for each of them."""
        top_k = self.model.experts.num_experts_per_tok if self.model.experts else 0
        return self.own_tokens * top_k * self.imbalance

    @property
    def evenly_routed(self) -> "Workload":
        return self.model_copy(update={"imbalance": 1.0})

    @property
    def uses_flex_dispatcher(self) -> bool:
        return self.settings.get("megatron.moe_token_dispatcher_type") == "flex"

    @property
    def fp8_scaling(self) -> Literal["block", "tensor"] | None:
        """Returns what shares one scale, if GEMMs run in FP8."""
        if not self.settings.get("megatron.fp8"):
            return None
        return "block" if self.settings.get("megatron.fp8_recipe") in ("blockwise", "mxfp8") else "tensor"
