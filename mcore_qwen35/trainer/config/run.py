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
from mcore_qwen35.trainer.config.reserved import unread_keys
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.trainer.config.sizes import Sizes, resolve_sizes
from mcore_qwen35.weights.drafters.finding import drafter_to_train
from mcore_qwen35.weights.sources.adapters import read_adapter_config
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, newest_checkpoint
from mcore_qwen35.weights.sources.models import ModelSource, locate_model, locate_tokenizer

LAYOUT_KEY = "parallel.pipeline_model_parallel_layout"
LOSS_STAGE_KEY = "mtp.loss_stage"
MAX_UNASKED_EPOCHS = 4  # that the default number of iterations may come to


@dataclass(frozen=True)
class Run:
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
        """Returns those that are still `auto`.

        Until the planner settles them, `placement` is an even split with `last`.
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
            section, _, key = name.partition(".")
            held = sections[section]
            sections[section] = held | {key: value} if isinstance(held, dict) else held.model_copy(update={key: value})
        run = resolve_run(self.config.model_copy(update=sections), source=self.source, defaults=self.defaults)
        return replace(run, train_iters=self.train_iters, chosen=self.chosen)

    def with_images(self, *, has_images: bool, trains_on_images: bool, resumed: Checkpoint | None = None) -> "Run":
        """Returns the run with the vision tower, if `data.images` is open and the data or checkpoint calls for it."""
        if self.config.train.trainable.vision == "full" and self.train_iters and not trains_on_images:
            raise UserError("train.trainable has vision: full, but no row of data.train has an image. Remove it.")
        if self.config.data.images is None and (has_images or (resumed and resumed.manifest.has_vision)):
            return self.varied({"data.images": True})
        return self

    def with_length(self, sequences: int, iteration: int = 0, consumed: int = 0) -> "Run":
        """Returns the run with its epochs or samples turned into iterations. Earlier ones may have had other sizes."""
        train = self.config.train
        if not (total := train.train_samples or (train.epochs or 0) * sequences):
            return self
        left = (math.ceil if train.epochs else math.floor)(round(self.sizes.steps_until(consumed, total), 6))
        run = replace(self, train_iters=iteration + max(left, 0))
        if train.train_samples and not run.train_iters:
            raise UserError(f"train.train_samples is {total}, which is less than one global batch. Raise it.")
        _check_final_decay(run)
        return run

    def describe_length(self, sequences: int, iteration: int = 0, consumed: int = 0) -> str:
        """Says how often the run reads its data. A new run with no length of its own may not read it many times."""
        is_new = consumed == 0
        while iteration < self.train_iters and self.sizes.after(consumed).global_batch < self.sizes.global_batch:
            consumed += self.sizes.after(consumed).global_batch
            iteration += 1
        epochs = (consumed + (self.train_iters - iteration) * self.sizes.global_batch) / sequences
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
        return [*self._length_warnings(), *unread_keys(self.config)]

    def _length_warnings(self) -> list[str]:
        length, most = self.config.data.seq_length, trained_positions(self.source.config, self.architecture)
        if most is None or length <= most:
            return []
        original = self.architecture.yarn.original_max_position_embeddings if self.architecture.yarn else most
        return [
            f"warning: data.seq_length is {length}, and the model is made for {most} positions. For longer documents, "
            f"stretch them with YaRN: model.rope_scaling: {{rope_type: yarn, factor: {math.ceil(length / original)}, "
            f"original_max_position_embeddings: {original}}}."
        ]

    def tokenizer_folder(self) -> Path | None:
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
    _check_schedule(config)
    defaults = defaults or generation_of(config)
    config = with_defaults(config, EARLIER_DEFAULTS.get(defaults, {}))
    given = _length_keys(config) + ["train.train_iters"] * ("train_iters" in config.train.model_fields_set)
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} both say how long to train. Give one.")
    source = (source or locate_model(config.model.path, config.output.dir)).with_rope_scaling(config.model.rope_scaling)
    if config.model.load_optimizer and (source.kind != "checkpoint" or config.model.init == "random"):
        raise UserError(
            "model.load_optimizer needs model.path to name one of our checkpoints, with model.init: pretrained."
        )
    architecture = read_architecture(source.config, f"model.path ({source.name})")
    config = _with_adapters_settings(config, source, architecture)
    config = with_adapters_template(config, source)
    standalone = None
    if config.train.trainable.drafter:
        standalone = drafter_to_train(config.dflash, architecture, source.config, config.output.dir)
        config = config.model_copy(update={"mtp": MtpSection(num_steps=0)})
    # A frozen model never moves toward the labels, so the head must follow the model and not them.
    distils = config.mtp.num_steps and has_frozen_trunk(config.train.trainable, architecture)
    config = with_defaults(config, {"mtp.loss": "kl" if distils else "cross_entropy"})
    layout = _layout(config, architecture)
    sizes = resolve_sizes(config, architecture, layout, launched_ranks)
    check_trainable(config, architecture)
    reason = why_vision(config, source)
    if reason and source.kind == "preset":
        source = replace(source, config=config_with_tower(source.name)).with_rope_scaling(config.model.rope_scaling)
    vision = read_vision(source.config, architecture, reason) if reason else None
    loss_stage: LossStage = "mtp" if config.mtp.loss_stage == "mtp" else "last"
    drafter = MtpDrafter(config.mtp) if config.mtp.num_steps else standalone
    placement = ModelDescription.of(
        source,
        architecture,
        layout,
        drafter=drafter,
        vision=vision,
        trainable=config.train.trainable,
        loss_stage=loss_stage,
    ).placement
    run = Run(config, source, architecture, placement, sizes, config.train.train_iters, (), drafter, vision, defaults)
    if not _length_keys(config):
        _check_final_decay(run)
    return run


def _with_adapters_settings(config: RunConfig, source: ModelSource, model: Architecture) -> RunConfig:
    """In a LoRA run that begins from a PEFT adapter, the keys of `lora:` default to the adapter's."""
    if config.train.trainable.language_model != "lora" or config.model.init == "random":
        return config
    resumed = (
        newest_checkpoint(config.output.dir) if config.output.dir and (source.adapter or source.checkpoint) else None
    )
    if resumed:
        defaults = resumed.lora.model_dump() if resumed.manifest.origin.adapter else {}
    else:
        defaults = read_adapter_config(source.adapter).as_lora_section(model.num_layers) if source.adapter else {}
    given = config.lora.model_dump(exclude_unset=True)
    return config.model_copy(update={"lora": LoraSection.model_validate(defaults | given)})


def with_adapters_template(config: RunConfig, source: ModelSource) -> RunConfig:
    """An adapter was trained with the chat template that lies beside it, even where no tokenizer does."""
    if not source.adapter or source.adapter == source.tokenizer_folder or config.model.tokenizer:
        return config
    template = source.adapter / "chat_template.jinja"
    return with_defaults(config, {"data.chat_template": template}) if template.is_file() else config


def _length_keys(config: RunConfig) -> list[str]:
    """Returns the keys that are given in place of `train.train_iters`."""
    return [f"train.{name}" for name in ("epochs", "train_samples") if getattr(config.train, name)]


def _check_final_decay(run: Run) -> None:
    optimizer = run.config.optimizer
    needed = math.ceil(run.lr_warmup_iters) + (optimizer.lr_wsd_decay_iters or 0)
    if optimizer.lr_decay_style == "WSD" and run.train_iters and needed > run.lr_decay_iters:
        raise UserError(
            f"optimizer.lr_warmup_iters and lr_wsd_decay_iters add up to {needed}, but the schedule has "
            f"{run.lr_decay_iters} iterations. Shorten them, or set optimizer.lr_decay_iters."
        )


def _layout(config: RunConfig, architecture: Architecture) -> Layout:
    written, pp_size = config.parallel.pipeline_model_parallel_layout, config.parallel.pipeline_model_parallel_size
    standalone = config.train.trainable.drafter
    mtp = config.mtp.num_steps > 0 or bool(standalone)
    if written in (None, "auto"):
        # Megatron overlaps transfers only in an interleaved layout, so the planner will choose one.
        interleaved = written and (pp_size or 1) > 1 and config.megatron.get("overlap_p2p_comm") is True
        return Layout.even(architecture.num_layers, pp_size or 1, mtp, 2 if interleaved else 1)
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


def why_vision(config: RunConfig, source: ModelSource) -> str | None:
    """Returns what makes the run hold the vision tower, if anything does."""
    images, trains = config.data.images, config.train.trainable.vision == "full"
    if trains and images is False:
        raise UserError("train.trainable has vision: full, and data.images is false. Remove one of the two.")
    if images and config.model.init == "random" and not trains:
        raise UserError(
            "With images, model.init: random makes a vision tower whose weights would stay random. "
            "Set train.trainable: {vision: full}."
        )
    if images or trains:
        return "train.trainable has vision: full" if trains else "data.images is true"
    # It may have been trained, and an export would otherwise take the first source's.
    inherited = source.checkpoint and source.checkpoint.manifest.has_vision and config.model.init == "pretrained"
    return "The checkpoint holds a vision tower" if inherited else None


def check_trainable(config: RunConfig, model: Architecture) -> None:
    trainable, mtp = config.train.trainable, config.mtp
    # A resolved config of an earlier release spells out another `loss` than today's default.
    if config.dflash.model_dump(exclude={"loss"}, exclude_defaults=True) and not trainable.drafter:
        raise UserError("The `dflash:` settings would have no effect. Set train.trainable: dflash, or remove them.")
    frozen_trunk = has_frozen_trunk(trainable, model) and not trainable.drafter
    if frozen_trunk and (not mtp.num_steps or trainable.mtp == "frozen"):
        raise UserError(f"Nothing would train: train.trainable is {trainable} and mtp.num_steps is {mtp.num_steps}.")
    if frozen_trunk and not mtp.loss_scaling_factor:
        raise UserError("Nothing would train: the language model is frozen and mtp.loss_scaling_factor is 0.")
    if (
        mtp.num_steps
        and trainable.mtp != "full"
        and (config.model.init, config.model.init_mtp) == ("pretrained", "random")
    ):
        raise UserError(
            f"model.init_mtp: random makes a head whose weights would stay random, as train.trainable is {trainable}. "
            f"Set that to {{language_model: {trainable.language_model}, mtp: full}}."
        )
    parts: dict[str, Sequence[str]] = {"language_model": model.layer_types, "mtp": ["full_attention"] * mtp.num_steps}
    for part, kinds in parts.items():
        present = {
            "mlp",
            *(["experts"] if model.experts else []),
            *("gdn" if "linear" in kind else "attention" for kind in kinds),
        }
        if kinds and getattr(trainable, part) == "lora" and not present.intersection(config.lora.targets):
            raise UserError(f"lora.targets {config.lora.targets} names nothing that train.trainable's {part} has.")
    if config.lora != LoraSection() and not trainable.has_adapters:
        raise UserError("The `lora:` settings would have no effect. Set train.trainable: lora, or remove them.")
