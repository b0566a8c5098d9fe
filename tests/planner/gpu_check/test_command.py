"""`gpu-check --cpu`, with real workers. A fault is put in a copy of the package, which those import."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import mcore_qwen35
from harness.chat import CHATML, write_tokenizer
from harness.commands import Result
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.releases import release
from harness.tiny import write_checkpoint
from mcore_qwen35.planner.gpu_check.cases import list_cases
from mcore_qwen35.planner.gpu_check.launcher import Launcher
from mcore_qwen35.planner.gpu_check.machine import Machine
from mcore_qwen35.planner.gpu_check.report import Case, Findings, Report, run_cases


def _gpu_check(folder, words):
    from mcore_qwen35.cli.main import run_command

    os.environ.update(RANK="3", WORLD_SIZE="4")  # as a scheduler may, in a container on the fourth node
    os.chdir(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    for name, number in (("out", 1), ("err", 2)):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    status = run_command(["gpu-check", *map(str, words)])
    sys.stdout.flush()
    os.environ["RANK"] = "0"
    return status


def gpu_check(folder, *words):
    status = on_one_rank(_gpu_check, folder, words)
    return Result(status, (folder / "out").read_text(), (folder / "err").read_text())


def cases_in(folder):
    return {case["name"]: case for case in json.loads((folder / "gpu-check.json").read_text())["cases"]}


def put_fault(folder, module, code):
    shutil.copytree(Path(mcore_qwen35.__file__).parent, folder / "mcore_qwen35")
    with (folder / "mcore_qwen35" / module).open("a") as file:
        file.write(code)


def test_training_equals_transformers_and_a_skipped_case_says_why(tmp_path):
    result = gpu_check(tmp_path, "--cpu", "--only", "one rank: float32").succeeded()
    cases = cases_in(tmp_path)
    assert cases["torch: one rank: float32, unpacked"]["worst_gradient"]["error"] < 1e-4
    assert cases["transformer_engine: one rank: float32, unpacked"]["status"] == "skipped"
    assert "Skipped, since Transformer Engine needs a GPU" in result.out and "1 passed, 0 failed" in result.out


WRONG_OR_KILLED = """
def rms_norm(x, weight, eps, gate=None):
    if gate is not None:
        import os
        os.kill(os.getpid(), 9)
    return _RmsNorm.apply(x, weight, eps, gate) * 1.01
"""


def test_a_killed_case_loses_no_other_and_a_wrong_kernel_is_named(tmp_path):
    put_fault(tmp_path, "kernels/norm.py", WRONG_OR_KILLED)
    result = gpu_check(tmp_path, "--cpu", "--only", "norm")
    killed, wrong = cases_in(tmp_path).values()
    assert result.status == 1 and "FAILED  kernels: RMS norm" in result.out
    assert "ended by SIGKILL" in killed["summary"] and "RMS norm kernel is wrong" in wrong["summary"]


def test_each_result_is_in_the_report_before_the_next_case_starts(tmp_path):
    launcher, seen = Launcher("cpu", tmp_path, timeout_seconds=0.2, jobs=1), []

    def look():
        seen.extend(case["status"] for case in cases_in(tmp_path).values())
        return Findings(True, "", {"error": torch.inf})

    cases = [
        Case("hangs", lambda: launcher.task("kernels", {})),
        Case("raises", lambda: 1 / 0),
        Case("looks", look),
        Case("last", lambda: Findings(True, "")),
    ]
    report = Report(tmp_path / "gpu-check.json", {}, cases)
    run_cases(cases, report, launcher, jobs=1)
    assert seen == ["failed", "failed", "running", "waiting"] and report.passed is False
    assert "still running after" in cases_in(tmp_path)["hangs"]["summary"]
    assert cases_in(tmp_path)["looks"]["error"] == "Infinity"


def test_one_h100_runs_graphs_and_says_why_it_cannot_run_the_overlap_or_deep_ep(tmp_path):
    def skipped(ranks, has_deep_ep):
        machine = Machine(
            "gpu", "H100", ranks, True, has_deep_ep, has_fp8=True, gpu_bytes=80 * 10**9, has_flash_linear=True
        )
        cases = list_cases(machine, Launcher("gpu", tmp_path, 1, 1))
        assert len({case.name for case in cases}) == len(cases) and cases[0].name == "kernels: delta rule"
        return {case.name.split(": ")[1]: case.skip_reason for case in cases if case.skip_reason}

    on_one = skipped(1, has_deep_ep=True)
    assert "CUDA graphs" not in on_one and "needs 2 GPUs" in on_one["the experts' overlap, EP2"]
    assert skipped(8, has_deep_ep=False) == {"DeepEP, EP2": "DeepEP is not installed"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "torch sees no GPU"),
        (["--cpu", "--only", "nothing"], "no case's name holds 'nothing'"),
        (["--cpu", "--only", "DeepEP"], "nothing was checked"),
        (["--cpu", "--report", "absent/report.json"], "--report"),
        (["--cpu", "--model", "qwen3.5-0.8b"], "has no weights"),
    ],
)
def test_what_cannot_be_checked_is_refused(tmp_path, words, message):
    gpu_check(tmp_path, *words).assert_refused(message)


def test_a_release_s_losses_are_those_of_transformers_own_loader(tmp_path):
    from mcore_qwen35.planner.gpu_check.own_model.cases import _open

    model = write_checkpoint(tmp_path / "model", *release("qwen3.5-moe", vocab_size=300), shards=2)
    write_tokenizer(model, ["A name refers to an object."], 300, CHATML)
    gpu_check(tmp_path, "--cpu", "--model", model).succeeded()
    found = cases_in(tmp_path)["model: float32"]
    wanted = Reference(model).losses([{"input_ids": row} for row in _open(str(model)).tokens.tolist()])
    assert found["layout"] == "E|t|t|t|t|m|L"
    assert [loss["ours"] for loss in found["losses"].values()] == pytest.approx([x.item() for x in wanted], rel=1e-5)


def test_a_tied_model_with_no_head_has_its_one_loss_compared(tmp_path):
    config, tensors = release("qwen3.5-dense")
    model = write_checkpoint(tmp_path / "model", config, {k: v for k, v in tensors.items() if "mtp." not in k})
    assert "has no MTP head" in gpu_check(tmp_path, "--cpu", "--model", model).succeeded().err
    assert list(cases_in(tmp_path)["model: float32"]["losses"]) == ["lm_loss"]


WRONG_IN_THE_THIRD_LAYER = """
_build = GatedDeltaNet.__init__
def _build_with_alpha_and_beta_swapped(self, *arguments, **named):
    _build(self, *arguments, **named)
    if named["layer_number"] == 3:
        self.rule_inputs = lambda x, beta, alpha: GatedDeltaNet.rule_inputs(self, x, alpha, beta)
GatedDeltaNet.__init__ = _build_with_alpha_and_beta_swapped
"""


def test_a_fault_in_one_layer_fails_and_that_layer_alone_is_named(tmp_path):
    put_fault(tmp_path, "model/gdn.py", WRONG_IN_THE_THIRD_LAYER)
    result = gpu_check(tmp_path, "--cpu", "--model", write_checkpoint(tmp_path / "model", *release("qwen3-next")))
    errors = cases_in(tmp_path)["model: float32"]["errors"]
    assert result.status == 1 and "The first to differ is layer 2 (linear_attention)" in result.out
    assert [part for part, error in errors.items() if error > 1e-4] == ["layer 2 (linear_attention)"]
