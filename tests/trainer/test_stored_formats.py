"""What an earlier release stored must open in every later one. Never write the fixtures again: add new ones."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from harness.commands import command, into, read_metrics, read_safetensors
from harness.scenarios import parallel

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.versions
def test_format_1_written_by_megatron_0_16_1_on_two_ranks_resumes_and_exports(tmp_path):
    """The fixture holds a tiny run's inputs, its checkpoint of iteration 2, and its metrics up to iteration 4."""
    with tarfile.open(FIXTURES / "checkpoint-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    moved = {"model": {"path": str(tmp_path / "config.json")}, "data": {"train": str(tmp_path / "rows.jsonl")}}
    document = yaml.safe_load((tmp_path / "run.yaml").read_text())
    result = command("train", document, moved, parallel("Ett|m|L"), into(tmp_path / "run", export=True)).succeeded()
    assert "at iteration 2 of 4" in result.out
    expected = map(json.loads, (tmp_path / "uninterrupted.jsonl").read_text().splitlines())
    for ours, theirs in zip(read_metrics(tmp_path / "run"), expected, strict=True):
        for name in ("lm_loss", "mtp_loss", "grad_norm", "tokens"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)
    assert "mtp.fc.weight" in read_safetensors(tmp_path / "run" / "hf")
