"""A run: its config, with everything that follows from it and can be known without torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mcore_qwen35.bridge.description import ModelDescription, has_frozen_trunk
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture, trained_positions
from mcore_qwen35.model.architecture.presets import config_with_tower
from mcore_qwen35.model.architecture.trainable import LoraSection
from mcore_qwen35.model.architecture.vision import Vision, read_vision
from mcore_qwen35.model.drafters.mtp.drafter import MtpDrafter
from mcore_qwen35.model.drafters.mtp.settings import MtpSection
from mcore_qwen35.model.drafters.protocol import Drafter, StandaloneDrafter
from mcore_qwen35.trainer.config.defaults import CURRENT_DEFAULTS, EARLIER_DEFAULTS, generation_of, with_defaults
from mcore_qwen35.trainer.config.hidden_states import check_stored_states, layout_without_trunk, with_layout
from mcore_qwen35.trainer.config.reserved import unread_keys
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.trainer.config.sizes import Sizes, resolve_sizes
from mcore_qwen35.weights.drafters.finding import drafter_to_train
from mcore_qwen35.weights.sources.adapters import read_adapter_config
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, newest_checkpoint
from mcore_qwen35.weights.sources.models import ModelSource, locate_model, locate_tokenizer

LAYOUT_KEY = "parallel.pipeline_model_parallel_layout"
LOSS_STAGE_KEY = "mtp.loss_stage"
MAX_UNASKED_EPOCHS = 4  # The default `train_iters` is refused where it would read the data more often.


@dataclass(frozen=True)
class Run:
    """Made by `resolve_run`. Entry points hold one, and hand each part the settings that it reads."""

    config: RunConfig
    source: ModelSource
    architecture: Architecture
    placement: Placement
    sizes: Sizes
    train_iters: int
    chosen: tuple[str, ...] = ()  # the keys that were `auto`, and now hold the planner's choice
    drafter: Drafter | None = None  # what `m` holds
    vision: Vision | None = None  # the tower, if the first stage holds it
    defaults: int = CURRENT_DEFAULTS  # the generation of defaults that it began with

    @property
    def description(self) -> ModelDescription:
        """Returns what the run's `Bridge` builds."""
        trainable = self.config.train.trainable
        return ModelDescription(
            self.source, self.architecture, self.placement, self.drafter, self.vision, trainable, self.config.lora
        )

    @property
    def standalone(self) -> StandaloneDrafter | None:
        """Returns the drafter, if it is one that takes the MTP head's place."""
        return self.drafter if isinstance(self.drafter, StandaloneDrafter) else None

    @property
    def open_keys(self) -> tuple[str, ...]:
        """Returns the keys that are still `auto`.

        Until the planner chooses their values, `placement` is an even split with `mtp.loss_stage: last`.
        """
        is_auto = {
            LAYOUT_KEY: self.config.parallel.pipeline_model_parallel_layout == "auto",
            LOSS_STAGE_KEY: self.config.mtp.loss_stage == "auto",
        }
        return tuple(key for key, auto in is_auto.items() if auto)

    def varied(self, changes: Mapping[str, Any]) -> "Run":
        """Returns a run on as many ranks and of the same length, but with other values for some `section.key`s."""
        sections = dict(self.config)
        for name, value in {"cluster.world_size": self.sizes.world, **changes}.items():
            section_name, _, key = name.partition(".")
            section = sections[section_name]
            if isinstance(section, dict):
                sections[section_name] = section | {key: value}
            else:
                sections[section_name] = section.model_copy(update={key: value})
        config = self.config.model_copy(update=sections)
        run = resolve_run(config, source=self.source, defaults=self.defaults)
        return replace(run, train_iters=self.train_iters, chosen=self.chosen)

    def with_images(self, *, has_images: bool, trains_on_images: bool, resumed: Checkpoint | None = None) -> "Run":
        """Returns the run with the vision tower, if `data.images` is unset and the data or checkpoint needs it."""
        if self.config.train.trainable.vision == "full" and self.train_iters and not trains_on_images:
            raise UserError("train.trainable has vision: full, but no row of data.train has an image. Remove it.")
        if self.config.data.images is None and (has_images or (resumed and resumed.manifest.has_vision)):
            return self.varied({"data.images": True})
        return self

    def with_length(self, sequences: int, iteration: int = 0, consumed: int = 0) -> "Run":
        """Returns the run with `train.epochs` or `train.train_samples` turned into iterations.

        Args:
            sequences: In an epoch of the training data.
            iteration: The iterations done so far. They may have had another batch size.
            consumed: The sequences that those read.
        """
        train = self.config.train
        total = train.train_samples or (train.epochs or 0) * sequences
        if not total:
            return self
        steps = round(self.sizes.steps_until(consumed, total), 6)  # Float error must not add or lose a step.
        steps_left = math.ceil(steps) if train.epochs else math.floor(steps)
        run = replace(self, train_iters=iteration + max(steps_left, 0))
        if train.train_samples and not run.train_iters:
            raise UserError(f"train.train_samples is {total}, which is less than one global batch. Raise it.")
        _check_final_decay(run)
        return run

    def describe_length(self, sequences: int, iteration: int = 0, consumed: int = 0) -> str:
        """Says how many epochs the run is, and refuses a new run whose default length is too many.

        The arguments are those of `with_length`.
        """
        is_new = consumed == 0
        while iteration < self.train_iters and self.sizes.after(consumed).global_batch < self.sizes.global_batch:
            consumed += self.sizes.after(consumed).global_batch
            iteration += 1
        after_rampup = (self.train_iters - iteration) * self.sizes.global_batch
        epochs = (consumed + after_rampup) / sequences
        is_default = not _length_keys(self.config) and "train_iters" not in self.config.train.model_fields_set
        if is_default and is_new and epochs > MAX_UNASKED_EPOCHS:
            raise UserError(
                f"The default {self.train_iters:,} iterations would be {epochs:,.1f} epochs of data.train's "
                f"{sequences:,} sequences. Say how long to train, with train.epochs or train.train_iters."
            )
        return f"{self.train_iters:,} iterations are {epochs:,.2f} epochs of data.train"

    @property
    def output_dir(self) -> Path:
        return self.config.output.dir or Path("runs/default")

    @property
    def cache_root(self) -> Path:
        """Returns the folder that holds the tokenised data."""
        return self.config.data.cache_dir or self.output_dir / "cache"

    @property
    def lr_decay_iters(self) -> int:
        optimizer = self.config.optimizer
        return optimizer.lr_decay_iters or max(self.train_iters, optimizer.lr_warmup_iters + 1)

    @property
    def lr_warmup_iters(self) -> float:
        optimizer = self.config.optimizer
        return optimizer.lr_warmup_iters or (optimizer.lr_warmup_fraction or 0) * self.lr_decay_iters

    def warnings(self) -> list[str]:
        """Returns a line for each setting that is accepted but is probably a mistake."""
        return [*self._length_warnings(), *unread_keys(self.config)]

    def _length_warnings(self) -> list[str]:
        length = self.config.data.seq_length
        most = trained_positions(self.source.config, self.architecture)
        if most is None or length <= most:
            return []
        original = self.architecture.yarn.original_max_position_embeddings if self.architecture.yarn else most
        return [
            f"warning: data.seq_length is {length}, and the model is made for {most} positions. For longer documents, "
            f"stretch them with YaRN: model.rope_scaling: {{rope_type: yarn, factor: {math.ceil(length / original)}, "
            f"original_max_position_embeddings: {original}}}."
        ]

    def tokenizer_folder(self) -> Path | None:
        """Returns the folder of `model.tokenizer`, which may be downloaded, or else the model's own."""
        name = self.config.model.tokenizer
        return locate_tokenizer(name) if name else self.source.tokenizer_folder

    def resolved(self) -> dict[str, Any]:
        """Returns the config as plain values, with the defaults that depend on other keys filled in."""
        values = self.config.model_dump(mode="json")
        values["cluster"]["world_size"] = self.sizes.world
        values["parallel"] |= {
            "pipeline_model_parallel_size": self.sizes.pp,
            "pipeline_model_parallel_layout": "auto" if LAYOUT_KEY in self.open_keys else str(self.placement.layout),
            "sequence_parallel": self.sizes.sequence_parallel,
        }
        values["train"]["train_iters"] = None if _length_keys(self.config) else self.train_iters
        return values


def resolve_run(
    config: RunConfig, launched_ranks: int | None = None, source: ModelSource | None = None, defaults: int | None = None
) -> Run:
    """Finds the model, fills in the defaults that depend on it, and checks the keys against each other.

    Args:
        config: The run's YAML, validated.
        launched_ranks: The world size, under a launcher such as torchrun.
        source: The model, if it has been located already.
        defaults: The generation of defaults. If None, that of the run in `output.dir`, or else today's.
    """
    _check_schedule(config)
    defaults = defaults or generation_of(config)
    config = with_defaults(config, EARLIER_DEFAULTS.get(defaults, {}))
    _check_one_length(config)
    trainable = config.train.trainable

    source = source or locate_model(config.model.path, config.output.dir)
    source = source.with_rope_scaling(config.model.rope_scaling)
    if config.model.load_optimizer and (source.kind != "checkpoint" or config.model.init == "random"):
        raise UserError(
            "model.load_optimizer needs model.path to name one of our checkpoints, with model.init: pretrained."
        )
    architecture = read_architecture(source.config, f"model.path ({source.name})")
    config = _with_adapters_settings(config, source, architecture)
    config = with_adapters_template(config, source)

    standalone = None
    if trainable.drafter:
        standalone = drafter_to_train(config.dflash, architecture, source.config, config.output.dir)
        config = config.model_copy(update={"mtp": MtpSection(num_steps=0)})
    # A frozen model never moves toward the labels, so the head is distilled from the model instead.
    distils = config.mtp.num_steps and has_frozen_trunk(trainable, architecture)
    config = with_defaults(config, {"mtp.loss": "kl" if distils else "cross_entropy"})
    drafter = MtpDrafter(config.mtp) if config.mtp.num_steps else standalone

    check_stored_states(config, source, architecture)
    if config.data.hidden_states:
        layout = layout_without_trunk(config.parallel)
        config = with_layout(config, layout)
    else:
        layout = _layout(config, architecture)
    sizes = resolve_sizes(config, architecture, layout, launched_ranks)
    _check_trainable(config, architecture)

    vision = None
    vision_reason = _why_vision(config, source)
    if vision_reason:
        if source.kind == "preset":
            source = replace(source, config=config_with_tower(source.name))
            source = source.with_rope_scaling(config.model.rope_scaling)
        vision = read_vision(source.config, architecture, vision_reason)

    loss_stage: LossStage = "mtp" if config.mtp.loss_stage == "mtp" else "last"
    description = ModelDescription.of(
        source, architecture, layout, drafter=drafter, vision=vision, trainable=trainable, loss_stage=loss_stage
    )
    run = Run(
        config=config,
        source=source,
        architecture=architecture,
        placement=description.placement,
        sizes=sizes,
        train_iters=config.train.train_iters,
        drafter=drafter,
        vision=vision,
        defaults=defaults,
    )
    if not _length_keys(config):  # Otherwise the length depends on the data, and `with_length` checks it.
        _check_final_decay(run)
    return run


def _with_adapters_settings(config: RunConfig, source: ModelSource, model: Architecture) -> RunConfig:
    """In a LoRA run that begins from a PEFT adapter, the keys of `lora:` default to the adapter's."""
    if config.train.trainable.language_model != "lora" or config.model.init == "random":
        return config
    resumed = None
    if config.output.dir and (source.adapter or source.checkpoint):
        resumed = newest_checkpoint(config.output.dir)
    defaults: dict[str, Any] = {}
    if resumed and resumed.manifest.origin.adapter:
        defaults = resumed.lora.model_dump()
    elif not resumed and source.adapter:
        defaults = read_adapter_config(source.adapter).as_lora_section(model.num_layers)
    given = config.lora.model_dump(exclude_unset=True)
    return config.model_copy(update={"lora": LoraSection.model_validate(defaults | given)})


def with_adapters_template(config: RunConfig, source: ModelSource) -> RunConfig:
    """Makes a chat template in a PEFT adapter's folder the default, even if that folder has no tokenizer."""
    if not source.adapter or source.adapter == source.tokenizer_folder or config.model.tokenizer:
        return config
    template = source.adapter / "chat_template.jinja"
    return with_defaults(config, {"data.chat_template": template}) if template.is_file() else config


def _length_keys(config: RunConfig) -> list[str]:
    """Returns the keys that are given in place of `train.train_iters`."""
    return [f"train.{name}" for name in ("epochs", "train_samples") if getattr(config.train, name)]


def _check_one_length(config: RunConfig) -> None:
    given = _length_keys(config)
    if "train_iters" in config.train.model_fields_set:
        given.append("train.train_iters")
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} both say how long to train. Give one.")


def _check_final_decay(run: Run) -> None:
    optimizer = run.config.optimizer
    needed = math.ceil(run.lr_warmup_iters) + (optimizer.lr_wsd_decay_iters or 0)
    if optimizer.lr_decay_style == "WSD" and run.train_iters and needed > run.lr_decay_iters:
        raise UserError(
            f"optimizer.lr_warmup_iters and lr_wsd_decay_iters add up to {needed}, but the schedule has "
            f"{run.lr_decay_iters} iterations. Shorten them, or set optimizer.lr_decay_iters."
        )


def _layout(config: RunConfig, architecture: Architecture) -> Layout:
    written = config.parallel.pipeline_model_parallel_layout
    pp_size = config.parallel.pipeline_model_parallel_size
    standalone = config.train.trainable.drafter
    mtp = config.mtp.num_steps > 0 or bool(standalone)
    if written in (None, "auto"):
        # Megatron overlaps transfers only in an interleaved layout, so the planner will choose one.
        pp_size = pp_size or 1
        interleaved = written == "auto" and pp_size > 1 and config.megatron.get("overlap_p2p_comm") is True
        vp_size = 2 if interleaved else 1
        return Layout.even(architecture.num_layers, pp_size, mtp, vp_size)
    if not isinstance(written, str | list):
        raise UserError(
            f"parallel.pipeline_model_parallel_layout: {written!r} is not supported. "
            'Write a layout such as "Ett|tt|mL" or auto, or leave the key out for an even split.'
        )
    if standalone and not Layout.parse(written, pp_size).has_mtp:
        raise UserError(f"{LAYOUT_KEY} has no m, which is where the DFlash drafter goes. Add one before L.")
    return Layout.parse(written, pp_size, architecture.num_layers, mtp)


def _check_schedule(config: RunConfig) -> None:
    optimizer = config.optimizer
    if optimizer.lr_warmup_iters and optimizer.lr_warmup_fraction:
        raise UserError("optimizer.lr_warmup_iters and lr_warmup_fraction both say how long to warm up. Give one.")
    for key in ("min_lr", "lr_warmup_init"):
        if getattr(optimizer, key) > optimizer.lr:
            raise UserError(f"optimizer.{key} ({getattr(optimizer, key)}) is above optimizer.lr ({optimizer.lr}).")
    if optimizer.lr_decay_iters and optimizer.lr_warmup_iters >= optimizer.lr_decay_iters:
        raise UserError(
            f"optimizer.lr_warmup_iters ({optimizer.lr_warmup_iters}) must be below "
            f"optimizer.lr_decay_iters ({optimizer.lr_decay_iters})."
        )
    if optimizer.lr_decay_style == "WSD" and optimizer.lr_wsd_decay_iters is None:
        raise UserError("optimizer.lr_decay_style WSD needs optimizer.lr_wsd_decay_iters, the length of its decay.")


def _why_vision(config: RunConfig, source: ModelSource) -> str | None:
    """Returns what makes the run hold the vision tower, if anything does."""
    images = config.data.images
    trains = config.train.trainable.vision == "full"
    if trains and images is False:
        raise UserError("train.trainable has vision: full, and data.images is false. Remove one of the two.")
    if images and config.model.init == "random" and not trains:
        raise UserError(
            "With images, model.init: random makes a vision tower whose weights would stay random. "
            "Set train.trainable: {vision: full}."
        )
    if trains:
        return "train.trainable has vision: full"
    if images:
        return "data.images is true"
    # The checkpoint's tower may have been trained. If it were dropped, an export would take the original model's.
    inherited = source.checkpoint and source.checkpoint.manifest.has_vision and config.model.init == "pretrained"
    return "The checkpoint holds a vision tower" if inherited else None


def _check_trainable(config: RunConfig, model: Architecture) -> None:
    trainable = config.train.trainable
    mtp = config.mtp
    # A resolved config of an earlier release spells out another `loss` than today's default.
    if config.dflash.model_dump(exclude={"loss"}, exclude_defaults=True) and not trainable.drafter:
        raise UserError("The `dflash:` settings would have no effect. Set train.trainable: dflash, or remove them.")
    frozen_trunk = has_frozen_trunk(trainable, model) and not trainable.drafter
    if frozen_trunk and (not mtp.num_steps or trainable.mtp == "frozen"):
        raise UserError(f"Nothing would train: train.trainable is {trainable} and mtp.num_steps is {mtp.num_steps}.")
    if frozen_trunk and not mtp.loss_scaling_factor:
        raise UserError("Nothing would train: the language model is frozen and mtp.loss_scaling_factor is 0.")
    has_new_head = mtp.num_steps and config.model.init == "pretrained" and config.model.init_mtp == "random"
    if has_new_head and trainable.mtp != "full":
        raise UserError(
            f"model.init_mtp: random makes a head whose weights would stay random, as train.trainable is {trainable}. "
            f"Set that to {{language_model: {trainable.language_model}, mtp: full}}."
        )
    _check_lora(config, model)


def _check_lora(config: RunConfig, model: Architecture) -> None:
    trainable = config.train.trainable
    layer_types: dict[str, Sequence[str]] = {
        "language_model": model.layer_types,
        "mtp": ["full_attention"] * config.mtp.num_steps,
    }
    for part, kinds in layer_types.items():
        if not kinds or getattr(trainable, part) != "lora":
            continue
        present = {"gdn" if "linear" in kind else "attention" for kind in kinds}
        present.add("mlp")
        if model.experts:
            present.add("experts")
        if not present.intersection(config.lora.targets):
            raise UserError(f"lora.targets {config.lora.targets} names nothing that train.trainable's {part} has.")
    if config.lora != LoraSection() and not trainable.has_adapters:
        raise UserError("The `lora:` settings would have no effect. Set train.trainable: lora, or remove them.")
