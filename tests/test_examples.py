"""The tutorial and the examples, cut short, on the ranks that they ask for."""

import json
import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.ranks import on_one_rank, on_ranks
from harness.tiny import write_rows
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import resolve_run

ROOT = Path(__file__).parent.parent
SHORT = ["train.train_iters=2", "train.micro_batch_size=1", "train.global_batch_size=2", "optimizer.lr_warmup_iters=0"]
SHORT += ["train.eval_iters=1", "generate.limit=3", "generate.max_new_tokens=4"]


def _run_in(folder, words, alone):
    from mcore_qwen35.cli.main import run_command

    os.chdir(folder)
    if alone:
        del os.environ["RANK"]
    assert run_command(words) == 0, words


def run_lines(lines):
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "python":
            on_one_rank(_run_script, Path.cwd(), *words)
        elif words[1].startswith("examples/"):
            has_ranks = words[0] in ("train", "generate", "eval")
            count = resolve_run(load_config(Path(words[1]))).sizes.world if has_ranks else 1
            on_ranks(count, _run_in, Path.cwd(), words + SHORT, count == 1)
        else:
            on_one_rank(_run_in, Path.cwd(), words, True)


def _run_script(folder, script, destination):
    runpy.run_path(str(folder / script))["main"](folder / destination)


def in_heading(name):
    return re.findall(r"^#   (.*)", (ROOT / "examples" / name / f"{name}.yaml").read_text(), re.MULTILINE)


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    for name in ("configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)


def outputs(run):
    return [json.loads(line)["output_ids"] for line in Path(f"runs/{run}/generations.jsonl").read_text().splitlines()]


def test_the_tutorial_and_then_the_dflash_example():
    Path("data/gsm8k").mkdir(parents=True)
    rows = [{"question": f"What is twice {n}?", "answer": f"It is {n} + {n}.\n#### {2 * n}"} for n in range(20)]
    for name in ("train", "test"):
        write_rows(Path(f"data/gsm8k/{name}.jsonl"), rows)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    run_lines("".join(blocks).replace("\\\n", "").splitlines())
    assert outputs("gsm8k") == outputs("gsm8k-head") and Path("runs/gsm8k-head/hf/config.json").exists()
    assert len(outputs("demo-head")) == 3 and Path("runs/demo-head/hf/config.json").exists()
    run_lines(in_heading("dflash"))
    assert len(outputs("dflash")) == 3


def test_the_images_example():
    run_lines(in_heading("images"))
    assert len(outputs("images")) == 3


def test_the_slurm_script_takes_all_memory_and_warns_in_time_for_two_saves_of_the_397b():
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", (ROOT / "examples" / "slurm.sbatch").read_text(), re.M))
    checkpoint_bytes = 403e9 * (2 + 4 + 4 + 4)  # the bf16 weights, their fp32 masters and both moments
    assert options["mem"] == "0" and int(options["signal"].partition("@")[2]) >= 2 * checkpoint_bytes / 3.2e9


def slurm_attempt(status=None, failure=None, checked=0):
    """Runs the script with stand-ins for Slurm's commands. Returns its exit status, and whether it queued itself."""
    writes = [f"echo {status} > out/status"] * bool(status) + ["cp failure out/failure.json"] * bool(failure)
    Path("failure").write_text(json.dumps(failure, indent=2))
    Path("bin").mkdir(exist_ok=True)
    for name, text in {
        "srun": "; ".join(["sleep 0.02", *writes]),
        "scontrol": 'echo "$@"',
        "mcore-qwen35": f"exit {checked}",
    }.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a", "SLURM_JOB_NUM_NODES": "1", "PATH": f"bin:{os.defpath}"}
    done = subprocess.run(["bash", "examples/slurm.sbatch", "run.yaml", "out"], env=job, capture_output=True, text=True)
    return done.returncode, "requeue 7" in done.stdout


def test_the_slurm_script_restarts_after_a_lost_node_and_gives_up_where_an_iteration_fails_twice():
    again, gives_up = (0, True), (1, False)
    assert slurm_attempt("resumable") == again
    assert slurm_attempt("running", {"kind": "node_lost", "iteration": 12}) == again
    assert slurm_attempt("running", {"kind": "not_finite", "iteration": 30}) == again
    assert slurm_attempt("running", {"kind": "not_finite", "iteration": 30}) == gives_up
    write_rows(Path("out/metrics.jsonl"), [{"iteration": 39, "lm_loss": 1.0}])
    assert [slurm_attempt(), slurm_attempt()] == [again, gives_up]  # killed, with no record
    assert slurm_attempt("finished") == (0, False)
    assert slurm_attempt(None, {"kind": "refused", "iteration": None}) == gives_up
    assert slurm_attempt(checked=2) == gives_up  # a mistake in the YAML
    assert Path("out/status").read_text() == "finished\n"
