"""What `generate` and `eval` run: the model on the training layout, and how tokens are drawn from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture, trained_positions
from mcore_qwen35.model.architecture.parallel_sizes import check_parallel_sizes
from mcore_qwen35.model.architecture.values import MAX_SEQ_LENGTH
from mcore_qwen35.model.architecture.vision import Vision
from mcore_qwen35.model.drafters.mtp.drafter import MtpDrafter
from mcore_qwen35.model.drafters.mtp.settings import MtpSection
from mcore_qwen35.model.drafters.protocol import StandaloneDrafter
from mcore_qwen35.trainer.config.generate_section import GenerateSection
from mcore_qwen35.trainer.config.hidden_states import is_without_trunk, layout_without_trunk
from mcore_qwen35.trainer.config.run import Run, with_adapters_template
from mcore_qwen35.trainer.config.sampling import Sampling, decoding_sampling, model_stop_tokens
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.trainer.config.sizes import Sizes, resolve_world
from mcore_qwen35.trainer.runtime.status import read_status
from mcore_qwen35.weights.drafters.finding import could_be_a_drafter, open_drafter, saved_drafter
from mcore_qwen35.weights.sources.checkpoints import latest_result
from mcore_qwen35.weights.sources.models import ModelSource, locate_model

Note = Callable[[str], None]
_DEFAULT_MTP_DRAFTS = 3


@dataclass(frozen=True)
class Decoding:
    """A job of `generate` or `eval`."""

    run: Run  # the model as it is served. `m` holds the drafter, with a copy of the output projection.
    drafts: int  # tokens drafted in a round
    sampling: Sampling
    model_stop_tokens: tuple[int, ...]
    context: int  # the most tokens in a row, prompt and output

    @property
    def section(self) -> GenerateSection:
        return self.run.config.generate

    @property
    def output_dir(self) -> Path:
        return self.section.output_dir or self.run.output_dir

    @property
    def samples_drafts(self) -> bool:
        return self.section.draft_sample_method == "probabilistic" and self.sampling.temperature > 0

    @property
    def stage_ranks(self) -> int:
        """Returns the ranks that hold one copy of a stage between them. They all work on the same requests."""
        sizes = self.run.sizes
        return math.lcm(sizes.tp, sizes.ep * sizes.etp)

    @property
    def replicas(self) -> int:
        """Returns whole copies of the model, which share out the prompts."""
        return self.run.sizes.world // (self.run.sizes.pp * self.stage_ranks)

    def with_vision(self, vision: Vision) -> "Decoding":
        """Returns the job with the vision tower on its first stage."""
        placement = replace(self.run.placement, vision=True)
        run = replace(self.run, vision=vision, placement=placement)
        return replace(self, run=run)


def resolve_decoding(config: RunConfig, launched_ranks: int | None, note: Note) -> Decoding:
    """Finds the model and the drafter to decode with, and places them on the ranks.

    Args:
        config: The run's YAML, validated.
        launched_ranks: The world size, under a launcher such as torchrun.
        note: Is given each line that the user should see.
    """
    source, is_random = _source(config)
    source = source.with_rope_scaling(config.model.rope_scaling)
    config = with_adapters_template(config, source)
    architecture = read_architecture(source.config, f"The model {source.name}")
    drafts, standalone = _drafting(config, source, architecture)
    if standalone:
        for warning in standalone.warnings(architecture):
            note(warning)
    layout = _layout(config, architecture, source, drafts > 0, standalone, note)
    sizes = _sizes(config, architecture, layout.pp_size, launched_ranks, note)
    placement = Placement(
        layout,
        architecture.tie_word_embeddings,
        mtp_loss_stage="mtp",
        standalone_drafter=standalone.title if standalone else "",
        target_layers=standalone.target_layers if standalone else (),
    )
    run = Run(
        config=_served_config(config, source, is_random),
        source=source,
        architecture=architecture,
        placement=placement,
        sizes=sizes,
        train_iters=0,
        drafter=MtpDrafter(MtpSection()) if placement.has_mtp else standalone,
    )
    stop_tokens = model_stop_tokens(source)
    if config.generate.stop_token_ids is None:
        tokenizer = run.tokenizer_folder()
        tokenizer_may_stop = tokenizer is not None and (tokenizer / "tokenizer_config.json").is_file()
        can_stop = bool(stop_tokens) or tokenizer_may_stop
    else:
        can_stop = bool(config.generate.stop_token_ids)
    sampling = decoding_sampling(config.generate, source, can_stop)
    context = trained_positions(source.config, architecture) or MAX_SEQ_LENGTH
    return Decoding(run, drafts, sampling, stop_tokens, context)


def _sizes(config: RunConfig, model: Architecture, pp: int, launched_ranks: int | None, note: Note) -> Sizes:
    parallel = config.parallel
    tp = parallel.tensor_model_parallel_size
    cp = parallel.context_parallel_size
    ep = parallel.expert_model_parallel_size
    etp = parallel.expert_tensor_parallel_size
    check_parallel_sizes(model, tp, True, cp, ep, etp)
    world = resolve_world(config, pp, launched_ranks)
    if cp > 1:
        note("Decoding doesn't split a sequence, so the ranks of parallel.context_parallel_size are data-parallel.")
    return Sizes(world, pp, tp, cp=1, ep=ep, etp=etp, sequence_parallel=False, micro_batch=1, global_batch=world)


def _served_config(config: RunConfig, source: ModelSource, is_random: bool) -> RunConfig:
    """Drops the keys that only training reads. `lora:` goes too, since adapters are merged as the weights load."""
    model = config.model.model_dump(include={"dtype", "tokenizer"})
    model |= {"path": source.name, "backend": "torch", "init": "random" if is_random else "pretrained"}
    served = RunConfig.model_validate({"model": model})
    sections = {name: getattr(config, name) for name in ("cluster", "data", "generate", "eval", "output")}
    sections["train"] = served.train.model_copy(update={"seed": config.train.seed})
    return served.model_copy(update=sections)


def _source(config: RunConfig) -> tuple[ModelSource, bool]:
    """Returns the source, and whether its weights are random."""
    if config.generate.model:
        return locate_model(config.generate.model, key="generate.model"), False
    output_dir = config.output.dir
    checkpoint = latest_result(output_dir) if output_dir else None
    # A standalone drafter's checkpoint has no MTP head, and its model is the one that it began from.
    if checkpoint and not (checkpoint.trainable.drafter and _wants_mtp(config)):
        return locate_model(str(checkpoint.folder)), False
    if output_dir and not checkpoint and _has_trained(output_dir):
        raise UserError(
            f"The run in {output_dir} has trained, and its checkpoints are gone or not yet saved. "
            "Name the model in generate.model."
        )
    return locate_model(config.model.path), config.model.init == "random"


def _has_trained(output_dir: Path) -> bool:
    metrics = output_dir / "metrics.jsonl"
    has_stepped = metrics.is_file() and metrics.stat().st_size > 0
    return has_stepped or read_status(output_dir) in ("finished", "resumable")


def _layout(
    config: RunConfig,
    model: Architecture,
    source: ModelSource,
    drafts: bool,
    standalone: StandaloneDrafter | None,
    note: Note,
) -> Layout:
    written = config.parallel.pipeline_model_parallel_layout
    pp_size = config.parallel.pipeline_model_parallel_size
    if written == "auto":
        trained = source.checkpoint.manifest.config["parallel"] if source.checkpoint else {}
        if trained and pp_size in (None, trained["pipeline_model_parallel_size"]):
            written = trained["pipeline_model_parallel_layout"]
            pp_size = trained["pipeline_model_parallel_size"]
        else:
            written = None
        note(f"The layout `auto` decodes on {'the layout of the checkpoint' if written else 'an even split'}.")
    if is_without_trunk(written):  # Decoding needs the whole model.
        pp_size = layout_without_trunk(config.parallel).pp_size
        written = None
    if written is None:
        return Layout.even(model.num_layers, pp_size or 1, drafts)
    needs_head = True if drafts and not standalone else None  # None accepts a layout with or without m.
    layout = Layout.parse(written if isinstance(written, list) else str(written), pp_size, model.num_layers, needs_head)
    if standalone and not layout.has_mtp:
        note(f"The layout has no m, so the {standalone.title} drafter joins its last stage.")
        return layout.with_mtp()
    return layout if drafts else layout.without_mtp()


def _wants_mtp(config: RunConfig) -> bool:
    name = config.generate.drafter
    return name.lower() == "mtp" if name else not config.train.trainable.drafter


def _drafting(config: RunConfig, source: ModelSource, model: Architecture) -> tuple[int, StandaloneDrafter | None]:
    """Returns the number of drafts in a round, and the drafter if it is not the MTP head."""
    key = "generate.drafter"
    name = config.generate.drafter
    count = config.generate.num_speculative_tokens
    if name and name.lower() == "none":
        return 0, None
    if _wants_mtp(config):
        if not config.mtp.num_steps and (name or count):
            raise UserError(
                f"Drafts need the MTP head, which mtp.num_steps: 0 leaves out. Set that to 1, or {key}: none."
            )
        if not config.mtp.num_steps:
            return 0, None
        return (_DEFAULT_MTP_DRAFTS if count is None else count), None
    name = name or config.train.trainable.drafter or ""
    if name == "dflash":
        drafter = saved_drafter(source.checkpoint, model)
        if not drafter:
            raise UserError(
                f"{source.name} is no checkpoint with a DFlash drafter. Train one first, or set "
                f"{key} to a drafter's folder, mtp or none."
            )
    elif could_be_a_drafter(name):
        drafter = open_drafter(name, key, model)
    else:
        raise UserError(f"{key}: {name} is not mtp, dflash or none, and no folder or Hub id of a DFlash drafter.")
    if count and count > drafter.num_steps:
        raise UserError(
            f"generate.num_speculative_tokens is {count}, and {drafter.describe_limit()}. Lower it, or leave it out."
        )
    if count == 0:
        return 0, None
    return count or drafter.num_steps, drafter
