"""Which cases there are. Those that are likeliest to find a fault come first."""

from functools import partial
from typing import Any

from mcore_qwen35.compat.packages import Backend
from mcore_qwen35.model.kernel_check.cases import FUSED_ONLY_KERNELS, KERNELS
from mcore_qwen35.planner.gpu_check.kernels import check_kernel
from mcore_qwen35.planner.gpu_check.launcher import Launcher
from mcore_qwen35.planner.gpu_check.library import check_library
from mcore_qwen35.planner.gpu_check.machine import Machine
from mcore_qwen35.planner.gpu_check.parity import STEPS
from mcore_qwen35.planner.gpu_check.report import Case
from mcore_qwen35.planner.gpu_check.samples import Config, Samples, merged
from mcore_qwen35.planner.gpu_check.speed import GPU_BYTES_NEEDED, check_speed
from mcore_qwen35.planner.gpu_check.training import TrainingChecks


def _parallel(ranks: int, layout: str | None = None, pp: int = 1, tp: int = 1, cp: int = 1, ep: int = 1) -> Config:
    sizes = {
        "pipeline_model_parallel_layout": layout,
        "pipeline_model_parallel_size": pp,
        "tensor_model_parallel_size": tp,
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
    }
    return {"parallel": sizes, "cluster": {"world_size": ranks}}


def _megatron(**fields: Any) -> Config:
    return {"megatron": fields}


_GATHER: Config = {"ddp": {"overlap_param_gather": True}}
_ARRANGEMENTS = {
    "one rank": _parallel(1) | _GATHER,
    "Etttt|mL, PP2": _parallel(2, "Etttt|mL", pp=2),
    "Ett|tt|m|L, PP2 VP2": _parallel(2, "Ett|tt|m|L", pp=2),
    "TP2 SP EP2, recompute": _parallel(2, tp=2, ep=2) | _megatron(recompute_granularity="full"),
    "CP2": _parallel(2, cp=2) | _GATHER,
    "Etttt|mL, TP2 SP EP2 DP2": _parallel(8, "Etttt|mL", pp=2, tp=2, ep=2) | _GATHER,
}
_BF16 = "bfloat16, packed"
_FP8 = "FP8, tensorwise"
_FP32 = "float32, unpacked"
_PRECISIONS: dict[str, Config] = {
    _BF16: {},
    _FP8: _megatron(fp8="hybrid", fp8_recipe="tensorwise"),
    _FP32: {"model": {"dtype": "float32"}},
}
_GRAPHS = _megatron(
    cuda_graph_impl="transformer_engine", cuda_graph_modules=["attn", "moe_router"], cuda_graph_warmup_steps=1
)
_FEATURES: dict[str, Config] = {
    "three draft steps, KL": {"mtp": {"num_steps": 3, "loss": "kl", "loss_stage": "mtp"}},
    "head only, TV": {"train": {"trainable": "mtp"}, "mtp": {"num_steps": 2, "loss": "tv"}},
    "LoRA": {"train": {"trainable": "lora"}},
    "DFlash": {"train": {"trainable": "dflash"}},
    "images": {"train": {"trainable": {"vision": "full"}}},
}


def list_cases(machine: Machine, launcher: Launcher) -> list[Case]:
    maker = _CaseMaker(machine, launcher)
    default = machine.default_backend
    other: Backend = "torch" if default == "transformer_engine" else "transformer_engine"
    main_job, *other_arrangements = maker.arrangements(default, _BF16)
    other_kernels = []
    for name in KERNELS:
        if name != "delta rule":
            other_kernels += maker.kernels(name)
    return [
        *maker.kernels("delta rule"),
        main_job,
        *maker.fast_settings(),
        *other_kernels,
        *other_arrangements,
        *maker.arrangements("transformer_engine", _FP8),
        *maker.arrangements(default, _FP32),
        *maker.arrangements(other, _BF16),
        *maker.arrangements(other, _FP32),
        *maker.features(),
        maker.speed(),
    ]


class _CaseMaker:
    def __init__(self, machine: Machine, launcher: Launcher) -> None:
        self._machine = machine
        self._launcher = launcher
        self._samples = Samples(launcher.new_folder(), has_long_rows=machine.is_real_gpu)
        self._training = TrainingChecks(self._samples, launcher)

    def kernels(self, name: str) -> list[Case]:
        run = partial(check_kernel, name, self._machine, self._launcher)
        cases = [Case(f"kernels: {name}", run)]
        if name in FUSED_ONLY_KERNELS:
            skip_reason = (
                None if self._machine.has_flash_linear else "it runs only on a GPU with flash-linear-attention"
            )
            return [Case(f"kernels: {name}", run, skip_reason, is_optional=True)]
        if name == "delta rule":
            cases.append(Case(f"kernels: {name}, unpacked", partial(run, packed=False)))
        if name in ("attention", "grouped GEMM"):
            skip_reason = self._machine.why_no_transformer_engine()
            run_with_te = partial(run, uses_te=True)
            cases.append(Case(f"kernels: {name}, Transformer Engine's", run_with_te, skip_reason, is_optional=True))
        return cases

    def arrangements(self, backend: Backend, precision: str) -> list[Case]:
        rows = self._samples.unpacked if precision == _FP32 else self._samples.packed
        cases = []
        for name, arrangement in _ARRANGEMENTS.items():
            # With TP2, the small model's GDN projection is not the multiple of 16 that FP8 needs.
            if precision == _FP8 and arrangement["parallel"]["tensor_model_parallel_size"] > 1:
                continue
            settings = merged(rows, _PRECISIONS[precision], arrangement, {"model": {"backend": backend}})
            skip_reason = self._why_not(backend, settings)
            if precision == _FP8 and not self._machine.has_fp8:
                skip_reason = skip_reason or "this GPU has no FP8"
            run = partial(self._training.against_transformers, settings)
            cases.append(Case(f"{backend}: {name}: {precision}", run, skip_reason))
        return cases

    def fast_settings(self) -> list[Case]:
        machine = self._machine
        backend = machine.default_backend
        overlap = _megatron(overlap_moe_expert_parallel_comm=True, delay_wgrad_compute=machine.has_transformer_engine)
        flex = _megatron(moe_token_dispatcher_type="flex")
        # With two micro-batches on each rank, one's forward pass runs beside the other's backward pass.
        two_ranks = merged(self._samples.packed, _parallel(2, ep=2), {"train": {"global_batch_size": 4}})
        one_rank_with_graphs = merged(self._samples.unpacked, _parallel(1), _GRAPHS)
        if machine.has_deep_ep:
            no_deep_ep = None
        elif machine.place == "gpu":
            no_deep_ep = "DeepEP is not installed"
        else:
            no_deep_ep = "DeepEP needs a GPU for each rank"
        return [
            self._fast_setting("CUDA graphs", "transformer_engine", one_rank_with_graphs),
            self._fast_setting("the experts' overlap, EP2", backend, merged(two_ranks, overlap)),
            self._fast_setting("DeepEP, EP2", backend, merged(two_ranks, flex), no_deep_ep),
        ]

    def _fast_setting(self, name: str, backend: Backend, settings: Config, skip_reason: str | None = None) -> Case:
        settings = merged(settings, {"model": {"backend": backend}})
        run = partial(self._training.against_transformers, settings, stops=(STEPS,))
        skip_reason = self._why_not(backend, settings) or skip_reason
        return Case(f"{backend}: {name}: bfloat16", run, skip_reason, is_optional=True)

    def features(self) -> list[Case]:
        backend = self._machine.default_backend
        ranks = min(2, self._machine.ranks)
        layout = _parallel(2, "Ettttm|L", pp=2) if ranks > 1 else _parallel(1)
        placing = merged(layout, {"model": {"backend": backend}})
        cases = []
        for name, feature in _FEATURES.items():
            run = partial(self._training.against_one_cpu_rank, feature, placing, has_images=name == "images")
            cases.append(Case(f"{backend}: {name}: float32", run))
        library = partial(check_library, ranks, self._samples, self._launcher)
        decoding = partial(self._training.greedy_decoding, layout)
        return [
            *cases,
            Case(f"{backend}: the library, in a stock loop: float32", library),
            Case("torch: greedy decoding with drafts: float32", decoding),
        ]

    def speed(self) -> Case:
        machine = self._machine
        skip_reason = None
        if machine.place == "virtual gpu":
            skip_reason = "the virtual GPU has no speed"
        if machine.gpu_bytes and machine.gpu_bytes < GPU_BYTES_NEEDED:
            skip_reason = f"it needs a GPU of {GPU_BYTES_NEEDED // 2**30} GiB"
        return Case("speed", partial(check_speed, machine, self._launcher), skip_reason, runs_alone=True)

    def _why_not(self, backend: Backend, settings: Config) -> str | None:
        no_backend = self._machine.why_no_transformer_engine() if backend == "transformer_engine" else None
        return no_backend or self._machine.why_too_few_ranks(settings["cluster"]["world_size"])
