"""What `generate` and `eval` run: the model on the training layout, and how tokens are drawn from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mcore_qwen35.config.architecture import Architecture, read_architecture, text_config
from mcore_qwen35.config.checkpoint_folder import newest_checkpoint
from mcore_qwen35.config.dflash import last_layer_warning
from mcore_qwen35.config.dflash_section import DflashSection
from mcore_qwen35.config.drafting import Drafting, resolve_drafting, wants_mtp
from mcore_qwen35.config.generate_section import GenerateSection
from mcore_qwen35.config.model_source import ModelSource, locate_model
from mcore_qwen35.config.run import Run
from mcore_qwen35.config.schema import RunConfig
from mcore_qwen35.config.sizes import Sizes, resolve_world
from mcore_qwen35.config.text_files import read_json_object
from mcore_qwen35.config.values import MAX_SEQ_LENGTH, problem_of
from mcore_qwen35.config.vision import Vision
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement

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
    def stage_ranks(self) -> int:
        """The ranks that hold one copy of a stage between them. They all work on the same requests."""
        sizes = self.run.sizes
        return math.lcm(sizes.tp, sizes.ep * sizes.etp)

    @property
    def replicas(self) -> int:
        """Whole copies of the model, which share out the prompts."""
        return self.run.sizes.world // (self.run.sizes.pp * self.stage_ranks)

    def seeing(self, vision: Vision) -> "Decoding":
        """With the vision tower on the first stage."""
        return replace(self, run=replace(self.run, vision=vision, placement=replace(self.run.placement, vision=True)))


def resolve_decoding(config: RunConfig, launched_ranks: int | None, note: Note) -> Decoding:
    source, is_random = _source(config, note)
    architecture = read_architecture(source.config, f"The model {source.name}")
    drafting = resolve_drafting(config, source, architecture)
    drafts, dflash = drafting.drafts, drafting.dflash
    if dflash and (warning := last_layer_warning(dflash, architecture)):
        note(warning)
    layout = _layout(config, architecture, source, drafting, note)
    parallel, pp = config.parallel, layout.pp_size
    world = resolve_world(config, architecture, pp, launched_ranks)
    if parallel.context_parallel_size > 1:
        note("Decoding doesn't split a sequence, so the ranks of parallel.context_parallel_size are data-parallel.")
    tp, ep = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
    sizes = Sizes(world, pp, tp, 1, ep, parallel.expert_tensor_parallel_size, False, 1, global_batch=world)
    placement = Placement(
        layout,
        architecture.tie_word_embeddings,
        mtp_loss_stage="mtp",
        dflash_layers=dflash.target_layer_ids if dflash else (),
    )
    # Only these describe the model as it is served. LoRA adapters are merged as the weights load.
    model = config.model.model_dump(include={"dtype", "tokenizer"}) | {"path": source.name, "backend": "torch"}
    served = RunConfig.model_validate({"model": model | {"init": "random" if is_random else "pretrained"}})
    kept = {name: getattr(config, name) for name in ("cluster", "data", "generate", "eval", "output")}
    seeded = served.train.model_copy(update={"seed": config.train.seed})
    kept |= {"train": seeded, "dflash": DflashSection(path=drafting.folder)}
    run = Run(served.model_copy(update=kept), source, architecture, placement, sizes, 0, dflash=dflash)

    file = source.folder / "generation_config.json" if source.folder else None
    published = read_json_object(file, "The model") if file and file.is_file() else {}
    text = text_config(source.config)
    ends = [held["eos_token_id"] for held in (published, text, source.config) if held.get("eos_token_id") is not None]
    from_model = _published(published | {"stop_token_ids": ends[0] if ends else []}, file, note)
    given = [
        _DEFAULTS,
        *(held.model_dump(include=set(_DEFAULTS), exclude_none=True) for held in (from_model, config.generate)),
    ]
    context = text.get("max_position_embeddings")
    return Decoding(
        run,
        drafts,
        Sampling(**given[0] | given[1] | given[2]),
        tuple(from_model.stop_token_ids or ()),
        context if isinstance(context, int) and context > 0 else MAX_SEQ_LENGTH,
    )


def _source(config: RunConfig, note: Note) -> tuple[ModelSource, bool]:
    """And whether its weights are random."""
    if name := config.generate.model:
        return locate_model(name, key="generate.model"), False
    checkpoint = newest_checkpoint(config.output.dir, note) if config.output.dir else None
    # A DFlash run's checkpoint has no MTP head, and its model is the one that it began from.
    if checkpoint and not (checkpoint.manifest.dflash and wants_mtp(config)):
        return locate_model(str(checkpoint.folder)), False
    if config.model.init == "random":
        held = "no checkpoint with an MTP head" if checkpoint else "no checkpoint"
        note(f"warning: {config.output.dir} holds {held} and model.init is random, so the weights are too.")
    return locate_model(config.model.path), config.model.init == "random"


def _layout(config: RunConfig, model: Architecture, source: ModelSource, drafting: Drafting, note: Note) -> Layout:
    drafts = drafting.drafts > 0
    written, pp_size = config.parallel.pipeline_model_parallel_layout, config.parallel.pipeline_model_parallel_size
    if written == "auto":
        trained = source.checkpoint.manifest.config["parallel"] if source.checkpoint else {}
        same_depth = trained and pp_size in (None, trained["pipeline_model_parallel_size"])
        written = trained["pipeline_model_parallel_layout"] if same_depth else None
        pp_size = trained["pipeline_model_parallel_size"] if same_depth else pp_size
        note(f"The layout `auto` decodes on {'the layout of the checkpoint' if written else 'an even split'}.")
    if written is None:
        return Layout.even(model.num_layers, pp_size or 1, drafts)
    needs_head = True if drafts and not drafting.dflash else None
    layout = Layout.parse(written if isinstance(written, list) else str(written), pp_size, model.num_layers, needs_head)
    if drafting.dflash and not layout.has_mtp:
        note("The layout has no m, so the DFlash drafter joins its last stage.")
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
