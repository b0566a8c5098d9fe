"""What `make gpu-check` compares: training and decoding with transformers, and other ways to train with our CPU run."""

import functools
import itertools
import json
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks import gpu_parity
from benchmarks.gpu_parity import FP32_TOLERANCE, Steps
from benchmarks.shapes import BENCHMARK
from benchmarks.sides import run_process
from tests.support.commands import into, read_safetensors
from tests.support.host import EXAMPLES
from tests.support.pictures import pictured_rows, write_seeing_model
from tests.support.reference import Reference
from tests.support.scenarios import make_run, merged, parallel
from tests.support.tiny import ragged_rows, random_tensors, write_checkpoint, write_rows

# The releases' head sizes, so that the same kernels are chosen. All experts are active: a token that rounding sends to
# another expert would move the gradients more than most faults do.
SMALL = BENCHMARK | {
    "num_hidden_layers": 4,
    "vocab_size": 512,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "head_dim": 256,
    "num_attention_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Tiny but for GDN's heads. With keys of a few channels, normalising them magnifies fp32's rounding past the tolerance.
_SEEING = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_GATHER = {"ddp": {"overlap_param_gather": True}}
ARRANGEMENTS = {
    "one rank": parallel() | _GATHER,
    "Ett|tt|m|L, PP2 VP2": parallel("Ett|tt|m|L", 2),
    "TP2 SP EP2, recompute": parallel(tp=2, ep=2) | {"megatron": {"recompute_granularity": "full"}},
    "CP2": parallel(cp=2) | _GATHER,
    "Etttt|mL, TP2 SP EP2 DP2": parallel("Etttt|mL", tp=2, ep=2, world=8) | _GATHER,
}
_UNPACKED = {"data": {"packing": False, "seq_length": 128}, "train": {"global_batch_size": 8}}
_PACKED = {"data": {"packing": True, "seq_length": 1024}, "train": {"global_batch_size": 2}}  # one pack, twice
PRECISIONS = {
    "float32, unpacked": _UNPACKED | {"model": {"dtype": "float32"}},
    "bfloat16, packed": _PACKED,
    "FP8, tensorwise": _PACKED | {"megatron": {"fp8": "hybrid", "fp8_recipe": "tensorwise"}},
}
LOSS_TOLERANCES = {"float32": FP32_TOLERANCE, "bfloat16": 2**-7, "FP8": 2**-4}
_GRADIENT_TOLERANCES = {"float32": FP32_TOLERANCE, "FP8": sys.float_info.max}
FEATURES = {
    "three draft steps, KL": {"mtp": {"num_steps": 3, "loss": "kl", "loss_stage": "mtp"}},
    "head only, TV": {"train": {"trainable": "mtp"}, "mtp": {"num_steps": 2, "loss": "tv"}},
    "LoRA": {"train": {"trainable": "lora"}},
    "DFlash": {"train": {"trainable": "dflash"}},
    "images": {"train": {"trainable": {"vision": "full"}}},
}
_NEW_TOKENS = 8
_STEP_TOLERANCE = 1e-3  # A step is the difference of two weights, which fp32 has rounded.


@dataclass(frozen=True)
class Machine:
    backends: list[str]
    ranks: int
    has_fp8: bool
    entry_point: tuple[str, ...] = ("mcore_qwen35",)
    script_runner: tuple[str, ...] = ()  # what torchrun is given before a script


class Cases:
    """Iterating gives each case's name, and a function that runs it and returns its findings."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        # transformers runs on the CPU, with none of the kernels that are under test.
        sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))
        self.folder, self.machine, self.rows = folder, machine, ragged_rows(8, longest=128)
        self.model = write_checkpoint(folder / "model", SMALL, random_tensors(SMALL))
        self.text = {
            "model": {"path": str(self.model)},
            "data": {"train": str(write_rows(folder / "rows.jsonl", self.rows))},
        }
        self.images = {
            "model": {"path": str(write_seeing_model(folder / "seeing", **_SEEING))},
            "data": {"train": str(write_rows(folder / "images.jsonl", pictured_rows(folder)))},
        }
        self._lock = threading.Lock()  # transformers changes global state as it loads a model
        self._reference = functools.cache(functools.partial(gpu_parity.transformers_steps, self.model, self.rows))
        self._on_cpu = functools.cache(lambda name: self._steps(self._feature_run(name), on_cpu=True))
        self._split = parallel("Ettttm|L" if machine.ranks > 1 else None)

    def __iter__(self) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
        for backend, name, precision in itertools.product(self.machine.backends, ARRANGEMENTS, PRECISIONS):
            run = merged(self.text, PRECISIONS[precision], ARRANGEMENTS[name], {"model": {"backend": backend}})
            runs_fp8 = self.machine.has_fp8 and backend == "transformer_engine" and "TP2" not in name
            if make_run(run).sizes.world <= self.machine.ranks and (runs_fp8 or "FP8" not in precision):
                yield f"{backend}: {name}: {precision}", functools.partial(self._parity, run, precision)
        for backend, name in itertools.product(self.machine.backends, FEATURES):
            yield f"{backend}: {name}: float32", functools.partial(self._feature, name, backend)
        if self.machine.entry_point[0] != "mcore_qwen35.rehearsal":  # The virtual GPU runs only our own commands.
            yield "torch: the library, in a stock loop: float32", self._library
        yield "torch: greedy decoding with drafts: float32", self._decoding

    def _transformers(self, *arguments: Any) -> Steps:
        with self._lock:
            return self._reference(*arguments)

    def _launch(self, command: str, document: dict[str, Any], on_cpu: bool = False) -> None:
        (path := Path(tempfile.mkdtemp(dir=self.folder)) / "run.yaml").write_text(yaml.safe_dump(document))
        entry_point = ("mcore_qwen35",) if on_cpu else self.machine.entry_point
        # TF32 would keep only 10 bits of an fp32 product.
        environment = {"NVIDIA_TF32_OVERRIDE": "0"} | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
        run_process("-m", *entry_point, command, path, **environment)

    def _steps(self, document: dict[str, Any], on_cpu: bool = False) -> Steps:
        train = functools.partial(self._launch, "train", on_cpu=on_cpu)
        return gpu_parity.our_steps(train, Path(tempfile.mkdtemp(dir=self.folder)), document)

    def _parity(self, document: dict[str, Any], precision: str) -> dict[str, Any]:
        kind = precision.partition(",")[0]
        exact = self._transformers("float32" if kind == "float32" else "bfloat16")
        ours = gpu_parity.named_as_transformers(self._steps(document), document, exact)
        limit = self._transformers(kind, torch.bfloat16) if kind == "bfloat16" else _GRADIENT_TOLERANCES[kind]
        return gpu_parity.compare(ours, exact, LOSS_TOLERANCES[kind], limit)

    def _feature_run(self, name: str) -> dict[str, Any]:
        sizes = {"model": {"dtype": "float32"}, "data": {"seq_length": 256}, "train": {"global_batch_size": 2}}
        return merged(self.images if name == "images" else self.text, sizes, FEATURES[name])

    def _feature(self, name: str, backend: str) -> dict[str, Any]:
        ours = self._steps(merged(self._feature_run(name), self._split, {"model": {"backend": backend}}))
        return gpu_parity.compare(ours, self._on_cpu(name), FP32_TOLERANCE, FP32_TOLERANCE)

    def _library(self) -> dict[str, Any]:
        """Compares the step that examples/own_loop.py takes with the same step on the CPU."""
        pp, before, steps = min(2, self.machine.ranks), read_safetensors(self.model), []
        sizes = [f"--pp={pp}", *["--vp=2", "--layout=Ett|tt|m|L"] * (pp > 1), "--seq-length=128", "--microbatches=2"]
        step = ["--dtype=float32", "--steps=1", "--lr=1", "--adam-eps=1e-2"]
        for name, program in (("gpu", self.machine.script_runner), ("cpu", ())):
            out = self.folder / f"library-{name}"
            words = [*program, EXAMPLES / "own_loop.py", self.model, self.text["data"]["train"], out, *sizes, *step]
            launcher = (
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                f"--nproc-per-node={pp}",
            )
            run_process(
                *launcher, *words, NVIDIA_TF32_OVERRIDE="0", **{"CUDA_VISIBLE_DEVICES": ""} if name == "cpu" else {}
            )
            steps.append({name: weight - before[name] for name, weight in read_safetensors(out).items()})
        tensor, error = gpu_parity.worst_tensor(*steps, dict.fromkeys(before, _STEP_TOLERANCE))
        return {"passed": error <= _STEP_TOLERANCE, "errors": {tensor: error}}

    def _decoding(self) -> dict[str, Any]:
        settings = {"prompts": self.text["data"]["train"], "max_new_tokens": _NEW_TOKENS, "stop_token_ids": []}
        own = {"model": {"dtype": "float32"}, "generate": settings}
        self._launch("generate", merged(self.text, own, self._split, into(self.folder)))
        with self._lock:
            reference = Reference(self.model)
        rows = [json.loads(line) for line in (self.folder / "generations.jsonl").read_text().splitlines()]
        wanted = [reference.greedy(row["input_ids"][:-_NEW_TOKENS], _NEW_TOKENS, None) for row in rows]
        return {"passed": bool(rows) and [row["output_ids"] for row in rows] == wanted}
