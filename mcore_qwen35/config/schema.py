"""Every key of a run's YAML, with its default. docs/configuration.md is generated from this file."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_RANKS = 2**17
MAX_SEQ_LENGTH = 2**24
MAX_BATCH_SIZE = 2**20


def _number(value: Any) -> Any:
    """YAML 1.1 reads `1e4` as text, and people quote numbers. It also reads `yes` as a flag, which is no number."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def _one_of(choices: Any, **aliases: str) -> BeforeValidator:
    """Accepts a choice in any case, with - for _, or by another usual name."""

    def fold(text: str) -> str:
        return text.strip().lower().replace("-", "_").removeprefix("torch.")

    known = {fold(choice): choice for choice in get_args(choices)} | aliases
    return BeforeValidator(lambda value: known.get(fold(value), value) if isinstance(value, str) else value)


Count = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=2**63)]
Positive = Annotated[int, BeforeValidator(_number), Field(ge=1, lt=2**63)]
Ranks = Annotated[Positive, Field(le=MAX_RANKS)]
BatchSize = Annotated[Positive, Field(le=MAX_BATCH_SIZE)]
Real = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]

Init = Literal["pretrained", "random"]
Dtype = Literal["bfloat16", "float32"]
Backend = Literal["auto", "transformer_engine", "torch"]
Device = Literal["h100", "h200", "b200", "gb200"]
DecayStyle = Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
WsdStyle = Literal["exponential", "linear", "cosine", "minus_sqrt"]
TooLong = Literal["truncate", "drop", "error"]


def _key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSection(Section):
    path: str = _key(..., "A Hub id, a Hugging Face folder, one of our checkpoints, a `config.json` or a preset.")
    init: Annotated[Init, _one_of(Init)] = _key("pretrained", "`pretrained` or `random`.")
    init_mtp: Annotated[Init, _one_of(Init)] = _key(
        "pretrained", "`random` starts a new MTP head on a pretrained model, as a source without one needs."
    )
    load_optimizer: bool = _key(False, "Where `path` is a checkpoint, start from its optimizer's state too.")
    dtype: Annotated[Dtype, _one_of(Dtype, bf16="bfloat16", fp32="float32", float="float32")] = _key(
        "bfloat16", "`bfloat16` (with fp32 gradients and master weights) or `float32`."
    )
    backend: Annotated[Backend, _one_of(Backend, te="transformer_engine")] = _key(
        "auto", "`transformer_engine` or `torch`. `auto` takes the first on a GPU where it is installed."
    )
    tokenizer: str | None = _key(None, "A folder or Hub id, where `path` has no tokenizer. Token rows need none.")


class ClusterSection(Section):
    world_size: Ranks | None = _key(None, "Ranks in all. Default: torchrun's, else the fewest that `parallel` needs.")
    device: Annotated[Device, _one_of(Device)] | None = _key(
        None, "`h100`, `h200`, `b200` or `gb200`: the GPU whose memory `check` compares with."
    )
    distributed_timeout_minutes: Positive = _key(30, "How long a rank waits for the others before the run fails.")


class ParallelSection(Section):
    pipeline_model_parallel_size: Ranks | None = _key(None, "PP. Default: the layout's number of stages, else 1.")
    pipeline_model_parallel_layout: Any = _key(
        None, "Megatron's string or list form. More stages than PP interleave them. Default: an even split."
    )
    tensor_model_parallel_size: Ranks = _key(1, "TP.")
    sequence_parallel: bool | None = _key(None, "SP. Default: on where TP is above 1. MoE with TP needs it.")
    context_parallel_size: Ranks = _key(1, "CP.")
    expert_model_parallel_size: Ranks = _key(1, "EP.")
    expert_tensor_parallel_size: Ranks = _key(1, "TP inside each routed expert.")


class MtpSection(Section):
    num_steps: Count = _key(1, "1 trains the MTP head; 0 leaves it out.")
    loss_scaling_factor: Real = _key(0.1, "The weight of `mtp_loss` in the objective.")
    loss_stage: Literal["auto", "last"] = _key("last", "Where MTP's vocabulary projection runs. `auto` takes `last`.")


class DataSection(Section):
    train: UserPath | None = _key(None, "A `.txt` file, or JSONL rows of `text` or `input_ids`. Training needs it.")
    valid: UserPath | None = _key(None, "The same, for the validation loss.")
    seq_length: Annotated[Positive, Field(ge=2, le=MAX_SEQ_LENGTH)] = _key(4096, "Tokens in a sequence.")
    shuffle: bool = _key(True, "A new seeded order each epoch; else file order.")
    packing: bool = _key(True, "Fill each sequence with several documents, which never see each other.")
    too_long: Annotated[TooLong, _one_of(TooLong)] = _key(
        "truncate", "For a token row past `seq_length`: `truncate`, `drop` or `error`. Text is split, never cut."
    )
    cache_dir: UserPath | None = _key(None, "Where tokenised data is kept. Default: `output.dir/cache`.")


class TrainSection(Section):
    train_iters: Count = _key(1000, "Optimizer steps in all.")
    micro_batch_size: BatchSize = _key(1, "Sequences in a forward pass.")
    global_batch_size: BatchSize = _key(16, "Sequences in a step. A pack is one.")
    seed: Annotated[Count, Field(lt=2**31)] = _key(1234, "For random weights, data order and dropout.")
    trainable: Literal["all", "mtp"] = _key("all", "`all`, or `mtp` for the head alone on a frozen model.")
    eval_interval: Count = _key(100, "Iterations between validations. The last iteration always has one.")
    eval_iters: Positive = _key(10, "The most global batches of `data.valid` that a validation reads.")
    log_interval: Positive = _key(10, "Iterations between console lines, where the console is no terminal.")
    save_interval: Count = _key(500, "Iterations between checkpoints. The last iteration always has one.")
    keep_checkpoints: Positive = _key(3, "How many of the newest checkpoints stay.")
    save_retain_interval: Positive | None = _key(None, "Checkpoints of iterations that are multiples of this stay too.")
    async_save: bool = _key(False, "Copy the state to host memory, and write it while training goes on.")
    exit_duration_in_mins: Annotated[Real, Field(gt=0)] | None = _key(
        None, "Save and exit, resumable, at the first iteration that ends this long after the launch."
    )


class OptimizerSection(Section):
    """Any other field of Megatron's `OptimizerConfig` may stand here too."""

    model_config = ConfigDict(extra="allow")

    lr: Real = _key(1e-5, "The peak learning rate of AdamW.")
    min_lr: Real = _key(0.0, "Where the decay ends.")
    lr_decay_style: Annotated[DecayStyle, _one_of(DecayStyle)] = _key(
        "constant", "`constant`, `linear`, `cosine`, `inverse-square-root` or `WSD`."
    )
    lr_decay_iters: Positive | None = _key(None, "The iteration at which the decay ends. Default: `train_iters`.")
    lr_warmup_iters: Count = _key(0, "Iterations of linear warm-up.")
    lr_warmup_init: Real = _key(0.0, "The first iteration's learning rate under warm-up.")
    lr_wsd_decay_iters: Positive | None = _key(None, "The length of WSD's final decay. WSD needs it.")
    lr_wsd_decay_style: Annotated[WsdStyle, _one_of(WsdStyle)] = _key(
        "exponential", "`exponential`, `linear`, `cosine` or `minus_sqrt`."
    )
    weight_decay: Real = _key(0.01, "Decoupled. As in Megatron, one-dimensional parameters get none.")
    adam_beta1: Annotated[Real, Field(lt=1)] = _key(0.9, "AdamW's first beta.")
    adam_beta2: Annotated[Real, Field(lt=1)] = _key(0.999, "AdamW's second beta.")
    adam_eps: Annotated[Real, Field(gt=0)] = _key(1e-8, "AdamW's epsilon.")
    clip_grad: Real = _key(1.0, "The largest gradient norm; 0 turns clipping off.")


class OutputSection(Section):
    dir: UserPath | None = _key(None, "Where the run writes. Default: `runs/` and the YAML file's name.")
    export: bool = _key(False, "Write `output.dir/hf` when training ends. With `train_iters: 0` that only converts.")
    tensorboard: bool = _key(False, "Also write the metrics to `output.dir/tensorboard`.")


class RunConfig(Section):
    model: ModelSection
    cluster: ClusterSection = ClusterSection()
    parallel: ParallelSection = ParallelSection()
    mtp: MtpSection = MtpSection()
    data: DataSection = DataSection()
    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    output: OutputSection = OutputSection()
    ddp: dict[str, Any] = _key({}, "Any field of Megatron's `DistributedDataParallelConfig`.")
    megatron: dict[str, Any] = _key({}, "Any field of Megatron's `TransformerConfig` that no other key decides.")


def sections() -> dict[str, type[Section]]:
    """The sections whose keys are ours."""
    kinds = {name: field.annotation for name, field in RunConfig.model_fields.items()}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}
