"""A run's YAML, section by section. docs/configuration.md is generated from it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from mcore_qwen35.model.architecture.rope import checked_override
from mcore_qwen35.model.architecture.trainable import LoraSection, Trainable
from mcore_qwen35.model.architecture.values import (
    BatchSize,
    Count,
    Positive,
    Ranks,
    Real,
    Section,
    UserPath,
    key,
    listed,
    numbers,
    one_of,
)
from mcore_qwen35.model.drafters.dflash.settings import DflashSection
from mcore_qwen35.model.drafters.mtp.settings import MtpSection
from mcore_qwen35.trainer.config.cluster_section import ClusterSection
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.config.generate_section import EvalSection, GenerateSection

Init = Literal["pretrained", "random"]
Dtype = Literal["bfloat16", "float32"]
Backend = Literal["auto", "transformer_engine", "torch"]
DecayStyle = Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
WsdStyle = Literal["exponential", "linear", "cosine", "minus_sqrt"]


class ModelSection(Section):
    path: str = key(
        ..., "A Hub id, a Hugging Face folder, a PEFT adapter, one of our checkpoints, a `config.json` or a preset."
    )
    init: Annotated[Init, one_of(Init)] = key("pretrained", "`pretrained` or `random`.")
    init_mtp: Annotated[Init, one_of(Init)] = key(
        "pretrained", "`random` starts a new MTP head on a pretrained model. A model that has no head needs this."
    )
    load_optimizer: bool = key(False, "If `path` is a checkpoint, also start from its optimizer state.")
    dtype: Annotated[Dtype, one_of(Dtype, bf16="bfloat16", fp32="float32", float="float32")] = key(
        "bfloat16", "`bfloat16` (with fp32 gradients and master weights) or `float32`."
    )
    backend: Annotated[Backend, one_of(Backend, te="transformer_engine")] = key(
        "auto", "`transformer_engine` or `torch`. `auto` uses Transformer Engine on a GPU, if it is installed."
    )
    tokenizer: str | None = key(None, "A folder or Hub id, for a `path` that has no tokenizer. Token rows need none.")
    rope_scaling: Annotated[dict[str, Any], BeforeValidator(checked_override)] | None = key(
        None, "[YaRN](training.md#longer-sequences), as `{rope_type: yarn, factor: 4}`. Default: the model's own."
    )


def _auto_in_any_case(written: Any) -> Any:
    return "auto" if isinstance(written, str) and written.strip().lower() == "auto" else written


class ParallelSection(Section):
    pipeline_model_parallel_size: Ranks | None = key(None, "PP. Default: the layout's number of stages, else 1.")
    pipeline_model_parallel_layout: Annotated[Any, BeforeValidator(_auto_in_any_case)] = key(
        None, "Megatron's string or list form, or `auto`. More stages than PP are interleaved. Default: an even split."
    )
    tensor_model_parallel_size: Ranks = key(1, "TP.")
    sequence_parallel: bool | None = key(None, "SP. Default: on where TP is above 1. MoE with TP needs it.")
    context_parallel_size: Ranks = key(1, "CP.")
    expert_model_parallel_size: Ranks = key(1, "EP.")
    expert_tensor_parallel_size: Ranks = key(1, "TP inside each routed expert.")


_SHORT_FOR = {
    "all": {},
    "mtp": {"language_model": "frozen"},
    "lora": {"language_model": "lora"},
    "dflash": {"dflash": "full"},
}


def _expand_trainable(value: Any) -> Any:
    """Turns a short name into a mode for each part, and fills in the modes that follow from those given."""
    if isinstance(value, str):
        if value.lower() not in _SHORT_FOR:
            raise ValueError(f"the supported values are {', '.join(map(repr, _SHORT_FOR))}, or a mapping of parts")
        value = _SHORT_FOR[value.lower()]
    if not isinstance(value, dict):
        return value
    known = [part for part in Trainable.model_fields if part != "drafter"] + ["dflash"]
    for part in value:
        if part not in known:
            raise ValueError(f"{part} is none of its parts: {', '.join(known)}")
    others = {part: mode for part, mode in value.items() if part != "dflash"}
    if value.get("dflash"):
        others_train = any(mode not in ("frozen", None) for mode in others.values())
        if value["dflash"] != "full" or others_train:
            raise ValueError(
                "a DFlash drafter trains on a frozen model, and in full, so no other part can train with it"
            )
        return {"language_model": "frozen", "mtp": "frozen", **value}
    if others.get("language_model") == "lora":
        return {"mtp": "lora", **others}
    return others


def _three_numbers(value: Any) -> Any:
    parts = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or len(parts) != 3:
        raise ValueError("it must be [start, increment, samples], such as [32, 32, 100000]")
    return parts


class TrainSection(Section):
    train_iters: Count = key(1000, "Total optimizer steps. The default is refused if it comes to over four epochs.")
    epochs: Annotated[Real, Field(gt=0, le=10**6)] | None = key(
        None, "In place of `train_iters`: passes over `data.train`, rounded up to whole steps."
    )
    train_samples: Positive | None = key(
        None, "In place of `train_iters`: total sequences, rounded down to whole steps."
    )
    micro_batch_size: BatchSize = key(1, "Sequences in a forward pass.")
    global_batch_size: BatchSize = key(16, "Sequences in a step. A packed sequence counts as one.")
    rampup_batch_size: Annotated[tuple[BatchSize, BatchSize, Count], BeforeValidator(_three_numbers)] | None = key(
        None, "`[start, increment, samples]`: the global batch grows evenly from `start` over the first `samples`."
    )
    seed: Annotated[Count, Field(lt=2**31)] = key(1234, "For random weights, data order and dropout.")
    trainable: Annotated[Trainable, BeforeValidator(_expand_trainable)] = key(
        Trainable(), "`all`, `mtp`, `lora`, `dflash`, or [a mode for each part](training.md#what-trains)."
    )
    eval_interval: Count = key(100, "Iterations between validations. The last iteration always has one.")
    eval_iters: Positive = key(
        10,
        "Global batches to read from each `data.valid` source, at most. They are a fixed sample of the whole source.",
    )
    log_interval: Positive = key(10, "Iterations between console lines, when the output is not a terminal.")
    save_interval: Count = key(500, "Iterations between checkpoints. The last iteration always has one.")
    keep_checkpoints: Positive = key(3, "How many of the newest checkpoints to keep.")
    save_retain_interval: Positive | None = key(
        None, "Also keep the checkpoint of each iteration that is a multiple of this."
    )
    async_save: bool = key(False, "Copy the state to host memory, and write it while training goes on.")
    no_save_optim: bool = key(False, "Save only the weights. A run that resumes from them starts a new optimizer.")
    save_frozen: bool = key(
        True, "Put frozen tensors in checkpoints, written once and hard-linked. If false, they refer to `model.path`."
    )
    change_at_resume: Annotated[list[str], BeforeValidator(listed)] = key(
        [],
        "Keys of the objective or the optimizer that are [meant to change](weights.md#resuming), as `[optimizer.lr]`.",
    )
    iterations_to_skip: Annotated[list[Positive], BeforeValidator(numbers)] = key(
        [], "Iterations whose samples are skipped, with no update. Use it to [get past a NaN](failures.md#a-nan)."
    )
    max_loss_spike: Annotated[Real, Field(gt=1)] | None = key(
        None, "[Skip a step](failures.md#spikes) whose loss is more than this many times the recent median."
    )
    max_grad_norm_spike: Annotated[Real, Field(gt=1)] | None = key(None, "The same, for `grad_norm`.")
    check_kernels: bool = key(True, "[Check each kernel's numbers](training.md#starting-on-gpus) before training.")
    exit_duration_in_mins: Annotated[Real, Field(gt=0)] | None = key(
        None, "Save and exit, resumable, at the first iteration that ends this long after the launch."
    )


class OptimizerSection(Section):
    """Any other field of Megatron's `OptimizerConfig` may stand here too."""

    model_config = ConfigDict(extra="allow")

    lr: Real = key(1e-5, "The peak learning rate of AdamW.")
    min_lr: Real = key(0.0, "Where the decay ends.")
    lr_decay_style: Annotated[DecayStyle, one_of(DecayStyle)] = key(
        "constant", "`constant`, `linear`, `cosine`, `inverse-square-root` or `WSD`."
    )
    lr_decay_iters: Positive | None = key(None, "The iteration at which the decay ends. Default: `train_iters`.")
    lr_warmup_iters: Count = key(0, "Iterations of linear warm-up.")
    lr_warmup_fraction: Annotated[Real, Field(lt=1)] | None = key(
        None, "In place of `lr_warmup_iters`: the warm-up's share of `lr_decay_iters`."
    )
    lr_warmup_init: Real = key(0.0, "The first iteration's learning rate under warm-up.")
    lr_wsd_decay_iters: Positive | None = key(None, "The length of WSD's final decay. WSD needs it.")
    lr_wsd_decay_style: Annotated[WsdStyle, one_of(WsdStyle)] = key(
        "exponential", "`exponential`, `linear`, `cosine` or `minus_sqrt`."
    )
    weight_decay: Real = key(0.01, "Decoupled. As in Megatron, one-dimensional parameters get none.")
    adam_beta1: Annotated[Real, Field(lt=1)] = key(0.9, "AdamW's first beta.")
    adam_beta2: Annotated[Real, Field(lt=1)] = key(0.999, "AdamW's second beta.")
    adam_eps: Annotated[Real, Field(gt=0)] = key(1e-8, "AdamW's epsilon.")
    clip_grad: Real = key(1.0, "The largest gradient norm; 0 turns clipping off.")


class OutputSection(Section):
    dir: UserPath | None = key(None, "Where the run writes. Default: `runs/` and the YAML file's name.")
    export: bool = key(
        False,
        "At the end, write `output.dir/hf` (and `adapter` after LoRA), or `dflash`. `train_iters: 0` only converts.",
    )
    trace: bool = key(False, "Write one measured iteration to `output.dir/trace.json`, as a Chrome trace.")
    tensorboard: bool = key(False, "Also write the metrics to `output.dir/tensorboard`.")
    wandb_project: str | None = key(None, "Also log the metrics to this Weights & Biases project.")


class RunConfig(Section):
    model: ModelSection
    cluster: ClusterSection = ClusterSection()
    parallel: ParallelSection = ParallelSection()
    mtp: MtpSection = MtpSection()
    data: DataSection = DataSection()
    train: TrainSection = TrainSection()
    lora: LoraSection = LoraSection()
    dflash: DflashSection = DflashSection()
    optimizer: OptimizerSection = OptimizerSection()
    generate: GenerateSection = GenerateSection()
    eval: EvalSection = EvalSection()
    output: OutputSection = OutputSection()
    ddp: dict[str, Any] = key({}, "Any field of Megatron's `DistributedDataParallelConfig`.")
    megatron: dict[str, Any] = key({}, "Any field of Megatron's `TransformerConfig` that no other key decides.")


def sections() -> dict[str, type[Section]]:
    """Returns each section's class by name. `megatron:` and `ddp:` have none, since their keys are Megatron's."""
    kinds = {name: field.annotation for name, field in RunConfig.model_fields.items()}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}
