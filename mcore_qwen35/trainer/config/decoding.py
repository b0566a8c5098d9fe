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
from mcore_qwen35.trainer.config.run import Run, with_adapters_template
from mcore_qwen35.trainer.config.sampling import Sampling, decoding_sampling, model_stop_tokens
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.trainer.config.sizes import Sizes, resolve_world
from mcore_qwen35.trainer.runtime.status import read_status
from mcore_qwen35.weights.drafters.finding import could_be_a_drafter, open_drafter, saved_drafter
from mcore_qwen35.weights.sources.checkpoints import latest_result
from mcore_qwen35.weights.sources.models import ModelSource, locate_model

Note = Callable[[str], None]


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
    source, is_random = _source(config)
    source = source.with_rope_scaling(config.model.rope_scaling)
    config = with_adapters_template(config, source)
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
    stop_tokens = model_stop_tokens(source)
    if config.generate.stop_token_ids is None:
        tokenizer = run.tokenizer_folder()
        can_stop = bool(stop_tokens or (tokenizer and (tokenizer / "tokenizer_config.json").is_file()))
    else:
        can_stop = bool(config.generate.stop_token_ids)
    sampling = decoding_sampling(config.generate, source, can_stop)
    context = trained_positions(source.config, architecture) or MAX_SEQ_LENGTH
    return Decoding(run, drafts, sampling, stop_tokens, context)


def _source(config: RunConfig) -> tuple[ModelSource, bool]:
    """Returns the source, and whether its weights are random."""
    if config.generate.model:
        return locate_model(config.generate.model, key="generate.model"), False
    output_dir = config.output.dir
    checkpoint = latest_result(output_dir) if output_dir else None
    # A standalone drafter's checkpoint has no MTP head, and its model is the one that it began from.
    if checkpoint and not (checkpoint.trainable.drafter and _wants_mtp(config)):
        return locate_model(str(checkpoint.folder)), False
    if output_dir and not checkpoint and read_status(output_dir) in ("finished", "resumable"):
        raise UserError(
            f"The run in {output_dir} has trained, and its checkpoints are gone. Name the model in generate.model."
        )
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
    return (0, None) if count == 0 else (count or drafter.num_steps, drafter)
