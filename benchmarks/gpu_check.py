"""On the GPUs that it finds, for each backend present: parity with transformers, then speed and memory beside it.

Gradients are read from a checkpoint after one step, where Adam's first moment is a tenth of them. So what is
compared has been through the real `train` command, its optimizer and its checkpoint.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_features import check_features
from benchmarks.shapes import BENCHMARK, ONE_GPU
from benchmarks.sides import MTP_FACTOR, measure, prepare, train
from mcore_qwen35.config.architecture import read_architecture
from mcore_qwen35.planning.shapes import flops_per_token
from mcore_qwen35.runtime.packages import is_installed
from mcore_qwen35.weights.table import Naming, weight_table
from tests.support.commands import read_checkpoint
from tests.support.compare import with_hugging_face_names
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
ARRANGEMENTS = {
    "one rank": parallel(),
    "Ett|tt|m|L, PP2 VP2": parallel("Ett|tt|m|L", 2),
    "TP2 SP EP2, recompute": parallel(tp=2, ep=2) | {"megatron": {"recompute_granularity": "full"}},
    "CP2": parallel(cp=2),
    "Etttt|mL, TP2 SP EP2 DP2": parallel("Etttt|mL", tp=2, ep=2, world=8),
}
UNPACKED = {"data": {"packing": False, "seq_length": 128}, "train": {"global_batch_size": 8}}
PACKED = {"data": {"packing": True, "seq_length": 1024}, "train": {"global_batch_size": 4}}  # one pack, four times
PRECISIONS = {
    "float32, unpacked": UNPACKED | {"model": {"dtype": "float32"}},
    "bfloat16, packed": PACKED,
    "FP8, packed": PACKED | {"megatron": {"fp8": "hybrid", "fp8_recipe": "tensorwise"}},
}
LOSS_TOLERANCES = {"float32, unpacked": 1e-4, "bfloat16, packed": 2**-7, "FP8, packed": 2**-4}
FP32_TOLERANCE = 1e-4
BF16_ALLOWANCE = 3.0

Tensors = dict[str, torch.Tensor]


def _errors(actual: Tensors, exact: Tensors) -> dict[str, float]:
    return {name: float((actual[name].float() - tensor).norm() / tensor.norm()) for name, tensor in exact.items()}


def bf16_limits(narrow: Tensors, exact: Tensors) -> dict[str, float]:
    """For each tensor, from transformers' own bf16 error on it, or on the median tensor where that is larger."""
    errors = _errors(narrow, exact)
    return {name: BF16_ALLOWANCE * max(error, statistics.median(errors.values())) for name, error in errors.items()}


def worst_tensor(actual: Tensors, exact: Tensors, limits: dict[str, float]) -> tuple[str, float]:
    """The one whose relative L2 error is the largest share of its limit, and that error."""
    errors = {name: math.inf if math.isnan(error) else error for name, error in _errors(actual, exact).items()}
    return max(errors.items(), key=lambda item: item[1] / limits[item[0]])


def _our_gradients(folder: Path, document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    # TF32 would keep only 10 bits of an fp32 product.
    (metrics,), _ = train(folder, document, NVIDIA_TF32_OVERRIDE="0")
    prefix, model = "optimizer.state.exp_avg.", make_run(document).architecture
    moments = {
        key.removeprefix(prefix): 10 * value for key, value in read_checkpoint(folder).items() if key.startswith(prefix)
    }
    return metrics, with_hugging_face_names(
        moments, weight_table(model, Naming.of_tensors(random_tensors(SMALL)), True)
    )


def check_parity(folder: Path, backends: list[str], ranks: int) -> bool:
    # The reference runs on the CPU, with none of the kernels that are under test.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))
    model, rows = write_checkpoint(folder / "model", SMALL, random_tensors(SMALL)), ragged_rows(8, longest=128)
    lm_loss, mtp_loss, exact = Reference(model).gradients(rows, MTP_FACTOR)
    limits = {
        "float32, unpacked": dict.fromkeys(exact, FP32_TOLERANCE),
        "bfloat16, packed": bf16_limits(Reference(model, torch.bfloat16).gradients(rows, MTP_FACTOR)[2], exact),
        "FP8, packed": dict.fromkeys(exact, sys.float_info.max),
    }
    base = {
        "model": {"path": str(model)},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "shuffle": False},
        "mtp": {"loss_scaling_factor": MTP_FACTOR},
        "train": {"train_iters": 1},
        "optimizer": {"clip_grad": 0},
        "megatron": {"moe_aux_loss_coeff": 0},
    }
    passed = True
    print(f"{'backend':20}{'arrangement':27}{'precision':19}{'loss error':>11}{'worst gradient':>16}{'its limit':>11}")
    for backend, name, precision in itertools.product(backends, ARRANGEMENTS, PRECISIONS):
        document = merged(base, PRECISIONS[precision], ARRANGEMENTS[name], {"model": {"backend": backend}})
        if make_run(document).sizes.world > ranks or ("FP8" in precision and not _runs_fp8(backend, name)):
            continue
        line = f"{backend:20}{name:27}{precision:19}"
        try:
            metrics, gradients = _our_gradients(Path(tempfile.mkdtemp(dir=folder)) / "run", document)
        except RuntimeError as error:
            print(f"{line}FAILED TO RUN\n{error}")
            passed = False
            continue
        loss_error = max(abs(metrics["lm_loss"] / lm_loss - 1), abs(metrics["mtp_loss"] / mtp_loss - 1))
        tensor, error = worst_tensor(gradients, exact, limits[precision])
        limit = limits[precision][tensor]
        good = error <= limit and loss_error <= LOSS_TOLERANCES[precision]
        print(f"{line}{loss_error:11.1e}{error:16.1e}{limit:11.1e}  {'ok' if good else f'FAILED ({tensor})'}")
        passed &= good
    return passed


def _runs_fp8(backend: str, arrangement: str) -> bool:
    return (
        backend == "transformer_engine" and arrangement == "one rank" and torch.cuda.get_device_capability() >= (8, 9)
    )


def compare_speed(folder: Path, backends: list[str], config: dict[str, Any], seq: int, dtype: str) -> None:
    run = prepare(folder, config, seq, batch=8, steps=5, dtype=dtype)
    timings = {"transformers": measure("transformers", run)}
    timings |= {
        f"ours, {backend}": measure("ours", merged(run, {"model": {"backend": backend}})) for backend in backends
    }
    print(
        f"\nOne rank, {dtype}, {seq} tokens a micro-batch\n"
        f"{'':26}{'tokens/s':>10}{'ratio':>7}{'TFLOP/s':>9}{'peak GB':>9}"
    )
    speeds = {name: statistics.median(timing.tokens_per_second) for name, timing in timings.items()}
    for name, speed in speeds.items():
        flops = flops_per_token(read_architecture(config, "the benchmark"), seq)
        rate, ratio = speed * flops / 1e12, speed / speeds["transformers"]
        print(f"{name:26}{speed:10.0f}{ratio:7.2f}{rate:9.2f}{timings[name].peak_bytes / 1e9:9.1f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on two CPU ranks, with a small model")
    on_cpu = parser.parse_args().cpu
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        print(
            "error: torch sees no GPU. `python -m benchmarks.gpu_check --cpu` rehearses the check without one.",
            file=sys.stderr,
        )
        return 2
    backends = ["torch"] + ["transformer_engine"] * (not on_cpu and is_installed("transformer_engine"))
    print("A rehearsal on the CPU" if on_cpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    print(f"torch {torch.__version__}; flash-linear-attention is {'present' if is_installed('fla') else 'absent'}\n")
    with tempfile.TemporaryDirectory() as scratch:
        passed = check_parity(Path(scratch), backends, 2 if on_cpu else torch.cuda.device_count())
        passed &= check_features(Path(scratch), backends, 2 if on_cpu else torch.cuda.device_count())
        (Path(scratch) / "speed").mkdir()
        compare_speed(
            Path(scratch) / "speed", backends, *((SMALL, 128, "float32") if on_cpu else (ONE_GPU, 4096, "bfloat16"))
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
