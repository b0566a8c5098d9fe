"""Speed and peak memory of import and export as a model grows, beside a plain copy of its files."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.peak import peak_growth
from benchmarks.shapes import BENCHMARK
from benchmarks.sides import train
from harness.processes import run_process

WIDE = BENCHMARK | {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts_per_tok": 2}
SIZES = [(2, 40), (20, 60)]  # layers, experts


def _measured(work: Callable[[], object]) -> tuple[float, int]:
    started = time.perf_counter()
    growth = peak_growth(work)
    return time.perf_counter() - started, growth


def _import(folder: Path) -> tuple[float, int]:
    from mcore_qwen35.compat.device import start_device

    device = start_device()
    from harness.scenarios import make_run
    from mcore_qwen35.bridge.bridge import Bridge
    from mcore_qwen35.trainer.groups import create_groups, join_world
    from mcore_qwen35.trainer.settings import megatron_settings

    run = make_run({"model": {"path": str(folder / "hf")}})
    join_world(device, 1)
    create_groups(run)
    bridge = Bridge(run.description, megatron_settings(run, "cpu").transformer)
    chunks = bridge.get_model()  # The rank's own shard is resident before the measurement begins.
    return _measured(lambda: bridge.load_weights(chunks))


def _export(folder: Path, workers: int | None = None) -> tuple[float, int]:
    from mcore_qwen35.weights.export.checkpoint import export
    from mcore_qwen35.weights.sources.checkpoints import newest_checkpoint

    def no_progress_bar(title: str, total: int) -> Any:
        return contextlib.nullcontext(lambda amount: None)

    checkpoint = newest_checkpoint(folder)
    return _measured(lambda: export(checkpoint, folder / "hf", no_progress_bar, workers=workers))


def _export_in_one_process(folder: Path) -> tuple[float, int]:
    return _export(folder, workers=1)


def _copy(folder: Path) -> float:
    """Returns the seconds to copy the export's files and flush them, as `cp -r` and `sync` do."""
    from mcore_qwen35.weights.files import publish

    started = time.perf_counter()
    publish(shutil.copytree(folder / "hf", folder / "partial"), folder / "copy")
    return time.perf_counter() - started


def _prepare_cache(folder: Path, cached: bool) -> None:
    """Puts the folder's files into the page cache, or takes them out of it."""
    os.sync()
    for path in folder.rglob("*"):
        if not path.is_file():
            continue
        with path.open("rb") as file:
            if cached:
                while file.read(2**23):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _export_beside_copy(folder: Path, cached: bool) -> tuple[float, float]:
    """Returns the seconds of an export with the default workers, and of a copy just after it."""
    shutil.rmtree(folder / "hf")
    _prepare_cache(folder / "checkpoints", cached)
    export_seconds, _ = _in_a_new_process("export", folder)
    _prepare_cache(folder / "hf", cached)
    copy_seconds = _copy(folder)
    shutil.rmtree(folder / "copy")
    return export_seconds, copy_seconds


MEASUREMENTS = {"import": _import, "export": _export, "export-in-one-process": _export_in_one_process}


def _in_a_new_process(name: str, folder: Path) -> tuple[float, int]:
    output, _ = run_process("-m", __spec__.name, "--measure", name, "--folder", folder)
    seconds, peak = json.loads(output)
    return seconds, peak


def _show_size(layers: int, experts: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = WIDE | {"num_hidden_layers": layers, "num_experts": experts}
        (Path(scratch) / "config.json").write_text(json.dumps(config))
        folder = Path(scratch) / "run"
        # A frozen trunk has no gradients or master weights, which would take four times its memory.
        section = {"train_iters": 0, "trainable": "mtp"}
        train(folder, {"model": {"path": scratch, "init": "random"}, "train": section})
        results = {name: _in_a_new_process(name, folder) for name in ("export-in-one-process", "import")}
        gigabytes = sum(path.stat().st_size for path in (folder / "hf").iterdir()) / 1e9
        print(f"{layers} layers, {experts} experts, {gigabytes:.2f} GB")
        for name, (seconds, peak) in results.items():
            print(f"  {name}: {gigabytes / seconds:.2f} GB/s, memory rises by {peak / 1e6:.0f} MB")
        for cached in (True, False):
            pairs = [_export_beside_copy(folder, cached) for _ in range(repeats)]
            ratios = [export / copy for export, copy in pairs]
            export_speed = gigabytes / statistics.median(export for export, _ in pairs)
            copy_speed = gigabytes / statistics.median(copy for _, copy in pairs)
            print(
                f"  from {'the page cache' if cached else 'the disk'}: export {export_speed:.2f} GB/s, "
                f"copy {copy_speed:.2f} GB/s; the export takes {statistics.median(ratios):.2f} times as long "
                f"({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="pairs of an export and a copy; medians are shown")
    parser.add_argument("--measure", choices=MEASUREMENTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(MEASUREMENTS[options.measure](options.folder)))
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("bf16. The export and the copy are flushed to the disk. Python's start and imports are not timed.")
    for layers, experts in SIZES:
        _show_size(layers, experts, options.repeats)


if __name__ == "__main__":
    main()
