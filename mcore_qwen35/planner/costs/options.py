"""The fields of Megatron's configs that bear on a plan, read without importing Megatron."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.values import Positive, Real, problem_of
from mcore_qwen35.trainer.config.reserved import passthrough
from mcore_qwen35.trainer.config.schema import RunConfig

_BYTES = {"float32": 4, "fp32": 4, "float": 4, "bfloat16": 2, "bf16": 2, "float16": 2, "fp16": 2, "fp8": 1, "uint8": 1}
# Keys that change neither time nor memory by much.
_NEGLIGIBLE = (
    "*_coeff",
    "*_std",
    "*_lr",
    "*weight_decay",
    "check_for_*",
    "log_*",
    "moe_router_load_balancing_type",
    "moe_router_fusion",
    "moe_router_force_load_balancing",
    "delay_wgrad_compute",
)
# Keys that are left out while costs are measured.
_UNMEASURED = (
    "recompute_*",
    "distribute_saved_activations",
    "*p2p_comm*",
    "*_per_vp_stage",
    "pipeline_*",
    "overlap_moe_expert_parallel_comm",
    "delay_wgrad_compute",
    "ep_overlap_*",
    "*offload*",
    "fp8_param",
    "tp_comm_*",
    "cuda_graph_*",
)


def _itemsize(dtype: object) -> int:
    name = str(dtype).lower().removeprefix("torch.")
    if name not in _BYTES:
        raise ValueError("it must be a dtype such as bf16")
    return _BYTES[name]


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


Itemsize = Annotated[int, BeforeValidator(_itemsize)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Options(BaseModel):
    """Each field has Megatron's name and this project's default. None stands for a default that depends on the run."""

    model_config = ConfigDict(frozen=True)

    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block"] = "uniform"
    recompute_num_layers: Positive = 1
    recompute_modules: Names = ("core_attn",)
    microbatch_group_size_per_vp_stage: Positive | None = None
    overlap_p2p_comm: bool | None = None
    batch_p2p_comm: bool | None = None
    overlap_moe_expert_parallel_comm: bool = False
    fine_grained_activation_offloading: bool = False
    offload_modules: Names = ()
    activation_offload_fraction: Annotated[Real, Field(le=1)] = 1.0
    cuda_graph_impl: str = "none"
    cuda_graph_modules: Names = ()
    optimizer: str = "adam"
    grad_reduce_in_fp32: bool = True
    overlap_param_gather: bool = False
    use_distributed_optimizer: bool | None = None
    num_distributed_optimizer_instances: Positive = 1
    use_precision_aware_optimizer: bool = False
    store_param_remainders: bool = True
    optimizer_cpu_offload: bool = False
    optimizer_offload_fraction: Annotated[Real, Field(le=1)] = 0.0
    main_params_dtype: Itemsize = 4
    exp_avg_dtype: Itemsize = 4
    exp_avg_sq_dtype: Itemsize = 4

    @property
    def offloaded(self) -> float:
        """Returns the share of the optimizer that runs on the host."""
        return self.optimizer_offload_fraction if self.optimizer_cpu_offload else 0.0

    @property
    def offloaded_modules(self) -> tuple[str, ...]:
        return self.offload_modules if self.fine_grained_activation_offloading else ()

    @property
    def graphed_modules(self) -> tuple[str, ...]:
        return self.cuda_graph_modules if self.cuda_graph_impl != "none" else ()

    @property
    def selectively_recomputed(self) -> tuple[str, ...]:
        return self.recompute_modules if self.recompute_granularity == "selective" else ()


def _given(config: RunConfig) -> dict[str, tuple[str, Any]]:
    """Returns each field's section and value."""
    given = {}
    for section, values in passthrough(config).items():
        for key, value in values.items():
            if value is not None:
                given[key] = (section, value)
    return given


def read_options(config: RunConfig) -> Options:
    """Returns the options that the config's `megatron:`, `ddp:` and `optimizer:` sections give."""
    given = _given(config)
    try:
        return Options.model_validate({key: value for key, (_, value) in given.items()})
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        section, value = given[key]
        raise UserError(f"{section}.{key} is {value!r}: {problem_of(first)}.") from None


def is_measured(key: str) -> bool:
    """Returns whether a key under `megatron:` holds while costs are measured, on one stage with nothing recomputed."""
    return not _matches(key, _UNMEASURED)


def other_settings(config: RunConfig) -> dict[str, Any]:
    """Returns what else the run hands to Megatron that may change its time or memory, by `section.key`."""
    return {
        f"{section}.{key}": value
        for key, (section, value) in _given(config).items()
        if key not in Options.model_fields and not _matches(key, _NEGLIGIBLE)
    }
