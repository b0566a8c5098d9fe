"""What `generate` and `eval` run: the model on the training layout, and how tokens are drawn from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mcore_qwen35.architecture.language_model import Architecture, read_architecture, text_config, trained_positions
from mcore_qwen35.architecture.parallel_sizes import check_parallel_sizes
from mcore_qwen35.architecture.values import MAX_SEQ_LENGTH, problem_of
from mcore_qwen35.architecture.vision import Vision
from mcore_qwen35.config.generate_section import GenerateSection
from mcore_qwen35.config.run import Run
from mcore_qwen35.config.schema import RunConfig
from mcore_qwen35.config.sizes import Sizes, resolve_world
from mcore_qwen35.drafters.mtp.drafter import MtpDrafter
from mcore_qwen35.drafters.mtp.settings import MtpSection
from mcore_qwen35.drafters.protocol import StandaloneDrafter
from mcore_qwen35.drafters.registry import STANDALONE, open_drafter, saved_drafter
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.sources.checkpoints import newest_checkpoint
from mcore_qwen35.sources.models import ModelSource, locate_model
from mcore_qwen35.sources.text_files import read_json_object

Note = Callable[[str], None]
_DEFAULTS = {"max_new_tokens": 256, "temperature": 0.0, "top_k": 0, "top_p": 1.0, "presence_penalty": 0.0}
# With the values at which they do nothing.
_NOT_APPLIED = {"repetition_penalty": 1, "frequency_penalty": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    presence_penalty: float

    def __str__(self) -> str:
        drawn = f"temperature {self.temperature:g}, top_k {self.top_k}, top_p {self.top_p:g}"
        penalty = f", presence_penalty {self.presence_penalty:g}" if self.presence_penalty else ""
        return f"{drawn if self.temperature else 'greedy'}{penalty}, up to {self.max_new_tokens} new tokens"


@dataclass(frozen=True)
class Decoding:
    run: Run  # its `m` is the drafter, which has the output projection on its stage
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
        return replace(self, run=replace(self.run, vision=vision, placement=replace(self.run.placement, vision=True)))


def resolve_decoding(config: RunConfig, launched_ranks: int | None, note: Note) -> Decoding:
    source, is_random = _source(config, note)
    source = source.with_rope_scaling(config.model.rope_scaling)
    architecture = read_architecture(source.config, f"The model {source.name}")
    drafts, standalone = _drafting(config, source, architecture)
    for warning in standalone.warnings(architecture) if standalone else ():
        note(warning)
    layout = _layout(config, architecture, source, drafts > 0, standalone, note)
    parallel, pp = config.parallel, layout.pp_size
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    ep, etp = parallel.expert_model_parallel_size, parallel.expert_tensor_parallel_size
    check_parallel_sizes(architecture, tp, True, cp, ep, etp)
    world = resolve_world(config, pp, launched_ranks)
    if cp > 1:
        note("Decoding doesn't split a sequence, so the ranks of parallel.context_parallel_size are data-parallel.")
    sizes = Sizes(world, pp, tp, 1, ep, etp, False, 1, global_batch=world)
    placement = Placement(
        layout,
        architecture.tie_word_embeddings,
        mtp_loss_stage="mtp",
        standalone_drafter=standalone.title if standalone else "",
        target_layers=standalone.target_layers if standalone else (),
    )
    # Only these describe the model as it is served. LoRA adapters are merged as the weights load.
    model = config.model.model_dump(include={"dtype", "tokenizer"}) | {"path": source.name, "backend": "torch"}
    served = RunConfig.model_validate({"model": model | {"init": "random" if is_random else "pretrained"}})
    kept = {name: getattr(config, name) for name in ("cluster", "data", "generate", "eval", "output")}
    seeded = served.train.model_copy(update={"seed": config.train.seed})
    drafter = MtpDrafter(MtpSection()) if placement.has_mtp else standalone
    run = Run(
        served.model_copy(update=kept | {"train": seeded}), source, architecture, placement, sizes, 0, (), drafter
    )

    file = source.folder / "generation_config.json" if source.folder else None
    published = read_json_object(file, "The model") if file and file.is_file() else {}
    text = text_config(source.config)
    ends = [held["eos_token_id"] for held in (published, text, source.config) if held.get("eos_token_id") is not None]
    from_model = _published(published | {"stop_token_ids": ends[0] if ends else []}, file, note)
    given = [
        _DEFAULTS,
        *(held.model_dump(include=set(_DEFAULTS), exclude_none=True) for held in (from_model, config.generate)),
    ]
    return Decoding(
        run,
        drafts,
        Sampling(**given[0] | given[1] | given[2]),
        tuple(from_model.stop_token_ids or ()),
        trained_positions(source.config, architecture) or MAX_SEQ_LENGTH,
    )


def _source(config: RunConfig, note: Note) -> tuple[ModelSource, bool]:
    """Returns the source, and whether its weights are random."""
    if name := config.generate.model:
        return locate_model(name, key="generate.model"), False
    checkpoint = newest_checkpoint(config.output.dir, note) if config.output.dir else None
    # A standalone drafter's checkpoint has no MTP head, and its model is the one that it began from.
    if checkpoint and not (checkpoint.trainable.drafter and _wants_mtp(config)):
        return locate_model(str(checkpoint.folder)), False
    if config.model.init == "random":
        held = "no checkpoint with an MTP head" if checkpoint else "no checkpoint"
        note(f"warning: {config.output.dir} holds {held} and model.init is random, so the weights are too.")
    return locate_model(config.model.path), config.model.init == "random"


def _layout(
    config: RunConfig,
    model: Architecture,
    source: ModelSource,
    drafts: bool,
    standalone: StandaloneDrafter | None,
    note: Note,
) -> Layout:
    written, pp_size = config.parallel.pipeline_model_parallel_layout, config.parallel.pipeline_model_parallel_size
    if written == "auto":
        trained = source.checkpoint.manifest.config["parallel"] if source.checkpoint else {}
        same_depth = trained and pp_size in (None, trained["pipeline_model_parallel_size"])
        written = trained["pipeline_model_parallel_layout"] if same_depth else None
        pp_size = trained["pipeline_model_parallel_size"] if same_depth else pp_size
        note(f"The layout `auto` decodes on {'the layout of the checkpoint' if written else 'an even split'}.")
    if written is None:
        return Layout.even(model.num_layers, pp_size or 1, drafts)
    needs_head = True if drafts and not standalone else None
    layout = Layout.parse(written if isinstance(written, list) else str(written), pp_size, model.num_layers, needs_head)
    if standalone and not layout.has_mtp:
        note(f"The layout has no m, so the {standalone.title} drafter joins its last stage.")
        return layout.with_mtp()
    return layout if drafts else layout.without_mtp()


def _published(values: dict[str, Any], file: Path | None, note: Note) -> GenerateSection:
    """As in transformers, a model samples only if it says so, and then at temperature 1 unless it gives another."""
    for name, neutral in _NOT_APPLIED.items():
        if values.get(name) not in (None, neutral):
            note(f"warning: {file} sets {name} to {values[name]!r}, which decoding here doesn't apply.")
    known = {name: values[name] for name in (*_DEFAULTS, "stop_token_ids") if values.get(name) is not None}
    try:
        return GenerateSection.model_validate(
            {"temperature": 1} | known if values.get("do_sample") else known | {"temperature": 0}
        )
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]).replace("stop_token_ids", "eos_token_id")
        raise UserError(f"{file or 'The config'}: {name} is {first['input']!r}: {problem_of(first)}.") from None


def _wants_mtp(config: RunConfig) -> bool:
    name = config.generate.drafter
    return name.lower() == "mtp" if name else not config.train.trainable.drafter


def _drafting(config: RunConfig, source: ModelSource, model: Architecture) -> tuple[int, StandaloneDrafter | None]:
    """Returns the number of drafts in a round, and the drafter if it is not the MTP head."""
    name, count, key = config.generate.drafter, config.generate.num_speculative_tokens, "generate.drafter"
    if name and name.lower() == "none":
        return 0, None
    if _wants_mtp(config):
        if not config.mtp.num_steps and (name or count):
            raise UserError(
                f"Drafts need the MTP head, which mtp.num_steps: 0 leaves out. Set that to 1, or {key}: none."
            )
        return (3 if count is None else count) if config.mtp.num_steps else 0, None
    name = name or config.train.trainable.drafter or ""
    if name in STANDALONE:
        if not (drafter := saved_drafter(source.checkpoint, name, model)):
            raise UserError(
                f"{source.name} is no checkpoint with a {STANDALONE[name].title} drafter. Train one first, or set "
                f"{key} to a drafter's folder, mtp or none."
            )
    else:
        try:
            drafter = open_drafter(name, key, model)
        except UserError as error:
            not_a_name = f"is not mtp, {', '.join(STANDALONE)} or none, and no folder"
            raise UserError(str(error).replace("is no folder", not_a_name)) from None
    if count and count > drafter.num_steps:
        raise UserError(
            f"generate.num_speculative_tokens is {count}, and {drafter.describe_limit()}. Lower it, or leave it out."
        )
    return (0, None) if count == 0 else (count or drafter.num_steps, drafter)
