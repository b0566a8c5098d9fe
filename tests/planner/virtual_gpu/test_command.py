import json
import subprocess
import sys

import pytest
import yaml

from harness.commands import into, read_metrics
from harness.reference import Reference
from harness.scenarios import merged, parallel

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, "--local-addr=127.0.0.1"]], ids=["own ranks", "torchrun"])
def test_train_runs_on_the_virtual_gpu_of_each_rank(base, rows, tmp_path, monkeypatch, launcher):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    short = {"train": {"train_iters": 1, "global_batch_size": 2}, "data": {"valid": None}}
    document = merged(base(), short, parallel("Etttt|mL"), into(tmp_path))
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(document))
    words = ["-m", "mcore_qwen35.rehearsal", "--counts", tmp_path / "counts", "train", tmp_path / "run.yaml"]
    result = subprocess.run([sys.executable, *launcher, *words], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "virtual H100" in result.stderr and result.stderr.count("Ran on the virtual GPU") == 1
    (metrics,) = read_metrics(tmp_path)
    expected = [loss.item() for loss in Reference(document["model"]["path"]).losses(rows[:2])]
    assert [metrics["lm_loss"], metrics["mtp_loss"]] == pytest.approx(expected, rel=1e-5)
    launches = [json.loads((tmp_path / "counts" / f"rank{rank}.json").read_text())["launches"] for rank in (0, 1)]
    on_loss_stage = [any(line.startswith("mcore_qwen35/kernels/cross_entropy.py:") for line in by) for by in launches]
    assert on_loss_stage == [False, True]
