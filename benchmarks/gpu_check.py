"""On the GPUs that it finds, for each backend present: parity with transformers, then speed and memory beside it.

Gradients are read from a checkpoint after one step, where Adam's first moment is a tenth of them. So what is
compared has been through the real `train` command, its optimizer and its checkpoint.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.shapes import BENCHMARK, ONE_GPU, flops_per_token
from benchmarks.sides import MTP_FACTOR, prepare, time_ours, time_transformers, train
from mcore_qwen35.runtime.packages import is_installed
from mcore_qwen35.weights.table import Naming, weight_table
from tests.support.commands import read_checkpoint
from tests.support.compare import relative_error, with_hugging_face_names
from tests.support.reference import Reference
from tests.support.scenarios import make_run, merged, parallel
from tests.support.tiny import ragged_rows, random_tensors, write_checkpoint, write_rows

SMALL = BENCHMARK | {"num_hidden_layers": 4, "vocab_size": 512, "num_experts": 16, "num_experts_per_tok": 4}
ARRANGEMENTS = {
    "one rank": parallel(),
    "Ett|tt|m|L, PP2 VP2": parallel("Ett|tt|m|L", 2),
    "TP2 SP EP2": parallel(tp=2, ep=2),
    "CP2": parallel(cp=2),
    "Etttt|mL, TP2 SP EP2 DP2": parallel("Etttt|mL", tp=2, ep=2, world=8),
}
FP32_TOLERANCE = 1e-4  # for each tensor
BF16_ALLOWANCE = 2.0  # times the distance of transformers' own bf16 gradients from its fp32 ones


def _distance(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> float:
    """The mean over tensors of the relative L2 error, so that large tensors don't hide a small wrong one."""
    return statistics.mean(
        float((actual[name].float() - exact).norm() / exact.norm()) for name, exact in expected.items()
    )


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
    allowed = BF16_ALLOWANCE * _distance(Reference(model, torch.bfloat16).gradients(rows, MTP_FACTOR)[2], exact)
    base = {
        "model": {"path": str(model)},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "shuffle": False},
        "mtp": {"loss_scaling_factor": MTP_FACTOR},
        "train": {"train_iters": 1},
        "optimizer": {"clip_grad": 0},
        "megatron": {"moe_aux_loss_coeff": 0},
    }
    unpacked = {"data": {"packing": False, "seq_length": 128}, "train": {"global_batch_size": 8}}
    packed = {
        "data": {"packing": True, "seq_length": 1024},
        "train": {"global_batch_size": 4},
    }  # the one pack, four times
    passed = True
    print(f"{'backend':20}{'arrangement':27}{'data':19}{'loss error':>11}{'gradient error':>16}{'allowed':>9}")
    for backend in backends:
        for name, arrangement in ARRANGEMENTS.items():
            for dtype, data, label in (
                ("float32", unpacked, "float32, unpacked"),
                ("bfloat16", packed, "bfloat16, packed"),
            ):
                document = merged(base, data, arrangement, {"model": {"backend": backend, "dtype": dtype}})
                if make_run(document).sizes.world > ranks:
                    continue
                line = f"{backend:20}{name:27}{label:19}"
                try:
                    metrics, gradients = _our_gradients(Path(tempfile.mkdtemp(dir=folder)) / "run", document)
                except RuntimeError as error:
                    print(f"{line}FAILED TO RUN\n{error}")
                    passed = False
                    continue
                loss_error = max(abs(metrics["lm_loss"] / lm_loss - 1), abs(metrics["mtp_loss"] / mtp_loss - 1))
                worst = max(relative_error(gradients[key], exact[key]) for key in exact)
                error, limit = (worst, FP32_TOLERANCE) if dtype == "float32" else (_distance(gradients, exact), allowed)
                good = error <= limit and loss_error <= (FP32_TOLERANCE if dtype == "float32" else 2**-7)
                print(f"{line}{loss_error:11.1e}{error:16.1e}{limit:9.1e}  {'ok' if good else 'FAILED'}")
                passed &= good
    return passed


def compare_speed(folder: Path, backends: list[str], config: dict[str, Any], seq: int, dtype: str) -> None:
    run = prepare(folder, config, seq, batch=8, steps=5, dtype=dtype)
    timings = {"transformers": time_transformers(run, "grouped_mm")}
    timings |= {f"ours, {backend}": time_ours(merged(run, {"model": {"backend": backend}})) for backend in backends}
    print(
        f"\nOne rank, {dtype}, {seq} tokens a micro-batch\n"
        f"{'':26}{'tokens/s':>10}{'ratio':>7}{'TFLOP/s':>9}{'peak GB':>9}"
    )
    speeds = {name: statistics.median(timing.tokens_per_second) for name, timing in timings.items()}
    for name, speed in speeds.items():
        rate, ratio = speed * flops_per_token(config, seq) / 1e12, speed / speeds["transformers"]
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
        (Path(scratch) / "speed").mkdir()
        compare_speed(
            Path(scratch) / "speed", backends, *((SMALL, 128, "float32") if on_cpu else (ONE_GPU, 4096, "bfloat16"))
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
