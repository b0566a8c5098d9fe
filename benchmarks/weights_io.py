"""Speed and peak memory of import and export as a model grows, beside a plain copy of its files."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.peak import peak_growth
from benchmarks.shapes import BENCHMARK
from benchmarks.sides import run_process, train

WIDE = BENCHMARK | {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts_per_tok": 2}
SIZES = [(2, 4), (20, 4), (2, 40), (20, 40)]  # layers, experts


def _measured(work: Callable[[], object]) -> tuple[float, int]:
    started = time.perf_counter()
    growth = peak_growth(work)
    return time.perf_counter() - started, growth


def _import(folder: Path) -> tuple[float, int]:
    from mcore_qwen35.compat.device import start_device

    device = start_device()
    from mcore_qwen35.training.groups import create_groups, join_world
    from mcore_qwen35.training.megatron_config import make_bridge
    from mcore_qwen35.training.settings import megatron_settings
    from tests.support.scenarios import make_run

    run = make_run({"model": {"path": str(folder / "hf")}})
    join_world(device, 1)
    create_groups(run)
    bridge = make_bridge(run, megatron_settings(run, "cpu").transformer)
    chunks = bridge.get_model()  # The rank's own shard is resident before the measurement begins.
    return _measured(lambda: bridge.load_weights(chunks))


def _export(folder: Path) -> tuple[float, int]:
    from mcore_qwen35.sources.checkpoints import newest_checkpoint
    from mcore_qwen35.training.checkpoint.export import export

    checkpoint = newest_checkpoint(folder)
    return _measured(
        lambda: export(checkpoint, folder / "hf", lambda title, total: contextlib.nullcontext(lambda amount: None))
    )


def _copy(folder: Path) -> tuple[float, int]:
    from mcore_qwen35.runtime.files import publish

    return _measured(lambda: publish(shutil.copytree(folder / "hf", folder / "partial"), folder / "copy"))


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("bf16, files in the page cache; the export and the copy are flushed to the disk")
    print(
        f"{'layers':>7}{'experts':>8}{'GB':>7}"
        + "".join(f"{name + ' GB/s':>13}{'peak MB':>9}" for name in ("export", "import", "copy"))
    )
    for layers, experts in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "config.json").write_text(
                json.dumps(WIDE | {"num_hidden_layers": layers, "num_experts": experts})
            )
            train(folder / "run", {"model": {"path": scratch, "init": "random"}, "train": {"train_iters": 0}})
            results = [
                json.loads(run_process("-m", __spec__.name, name, folder / "run")[0])
                for name in ("export", "import", "copy")
            ]
            size = sum(path.stat().st_size for path in (folder / "run" / "hf").iterdir()) / 1e9
        print(
            f"{layers:7}{experts:8}{size:7.2f}"
            + "".join(f"{size / seconds:13.2f}{peak / 1e6:9.0f}" for seconds, peak in results)
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps({"export": _export, "import": _import, "copy": _copy}[sys.argv[1]](Path(sys.argv[2]))))
    else:
        main()
