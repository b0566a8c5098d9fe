"""On the GPUs that it finds, for each backend present: parity with transformers, then speed and memory beside it."""

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_kernels
from benchmarks.gpu_cases import SMALL, Cases, Machine
from benchmarks.shapes import ONE_GPU
from benchmarks.sides import measure, prepare, run_process
from mcore_qwen35 import __version__
from mcore_qwen35.architecture.language_model import read_architecture
from mcore_qwen35.compat.packages import has_apex, is_installed
from mcore_qwen35.planning.costs.shapes import flops_per_token
from mcore_qwen35.runtime.files import write_whole
from tests.support.scenarios import merged

_PACKAGES = "torch megatron-core transformer-engine flash-linear-attention flash-attn triton transformers"


def compare_speed(folder: Path, backends: list[str], config: dict[str, Any], seq: int, dtype: str) -> dict[str, Any]:
    folder.mkdir()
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
    flops, sides = flops_per_token(read_architecture(config, "the benchmark"), seq), {}
    for name, speed in speeds.items():
        rate, ratio, peak = speed * flops / 1e12, speed / speeds["transformers"], timings[name].peak_bytes
        print(f"{name:26}{speed:10.0f}{ratio:7.2f}{rate:9.2f}{peak / 1e9:9.1f}")
        sides[name] = {"tokens_per_second": speed, "tflops": rate, "peak_bytes": peak}
    return {"passed": True, "sides": sides}


def compare_kernels() -> dict[str, Any]:
    errors = json.loads(run_process("-m", "benchmarks.gpu_kernels")[0].splitlines()[-1])
    return {"passed": all(error <= gpu_kernels.TOLERANCE for error in errors.values()), "errors": errors}


def _machine(options: argparse.Namespace) -> tuple[str, Machine]:
    """Returns the device's name too."""
    if options.cpu:
        return "CPU", Machine(["torch"], 2, has_fp8=False)
    backends = ["torch"] + ["transformer_engine"] * is_installed("transformer_engine")
    if options.virtual:  # Triton's interpreter would take hours at these sizes.
        return "virtual GPU", Machine(backends, 2, True, ("mcore_qwen35.rehearsal", "--without", "fla"))
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    if options.share:
        return f"{torch.cuda.get_device_name()}, shared", Machine(
            backends, options.share, has_fp8, ("benchmarks.one_gpu",), ("-m", "benchmarks.one_gpu")
        )
    return torch.cuda.get_device_name(), Machine(backends, torch.cuda.device_count(), has_fp8)


def _versions() -> dict[str, Any]:
    found = {name: next(importlib.metadata.distributions(name=name), None) for name in _PACKAGES.split()}
    return {
        "mcore-qwen35": __version__,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "has_apex": has_apex(),
        **{name: package and package.version for name, package in found.items()},
    }


def _run_case(name: str, case: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    started = time.monotonic()
    try:
        findings = case() | {"seconds": round(time.monotonic() - started)}
    except RuntimeError as error:
        print(f"FAILED TO RUN  {name}\n{error}", flush=True)
        return {"name": name, "passed": False, "failure": str(error)}
    errors = "".join(f"; {part} {error:.1e}" for part, error in findings.get("errors", {}).items())
    if gradient := findings.get("worst_gradient"):
        errors = (
            f": losses within {findings['loss_error']:.1e}; gradient {gradient['error']:.1e} of at most "
            f"{gradient['limit']:.1e} ({gradient['tensor']}, step {gradient['step']})"
        )
    print(f"{'ok' if findings['passed'] else 'FAILED':8}{name}{errors} [{findings['seconds']} s]", flush=True)
    return {"name": name, **findings}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--cpu", action="store_true", help="rehearse on two CPU ranks, with a small model")
    place.add_argument("--virtual", action="store_true", help="rehearse on two ranks of the virtual GPU, untimed")
    place.add_argument("--share", type=int, metavar="RANKS", help="let up to this many ranks share the first GPU")
    parser.add_argument("--jobs", type=int, default=1, help="the number of comparisons to run at once; default: 1")
    parser.add_argument("--only", default="", metavar="TEXT", help="run just the cases whose names hold this text")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="default: gpu-check.json")
    options = parser.parse_args()
    if not options.report.parent.is_dir() or options.report.is_dir():
        parser.error(f"--report: {options.report} must name a file in a folder that exists.")
    if options.cpu or options.virtual:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU. --virtual or --cpu rehearses the check without one.")
    device, machine = _machine(options)
    report = {"device": device, "ranks": machine.ranks, "versions": _versions(), "passed": None, "cases": []}
    print(f"{machine.ranks} x {device}; {report['versions']}\n")
    with tempfile.TemporaryDirectory() as scratch:
        cases = dict(Cases(Path(scratch), machine))
        if not (options.virtual or options.cpu):
            cases["kernels at the 35B's sizes"] = compare_kernels
        if not options.virtual:
            sizes = (SMALL, 128, "float32") if options.cpu else (ONE_GPU, 4096, "bfloat16")
            cases["speed"] = lambda: compare_speed(Path(scratch) / "speed", machine.backends, *sizes)
        if not (names := [name for name in cases if options.only in name]):
            parser.error(f"--only: no case's name holds {options.only!r}. They are:\n" + "\n".join(cases))
        untimed = [name for name in names if not name.startswith("speed")]
        for chosen, jobs in ((untimed, options.jobs), (names[len(untimed) :], 1)):
            with ThreadPoolExecutor(jobs) as pool:
                for name, running in [(name, pool.submit(_run_case, name, cases[name])) for name in chosen]:
                    # Should a case hang, the report holds those before it, and its name.
                    write_whole(options.report, json.dumps(report | {"running": name}, indent=1) + "\n")
                    report["cases"].append(running.result())
    report["passed"] = all(case["passed"] for case in report["cases"])
    write_whole(options.report, json.dumps(report, indent=1) + "\n")
    print(f"\nThe report is in {options.report}. Please send it with any question about a failure.")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
