"""What setup.cfg admits is what the test environments run, and what NVIDIA's containers have."""

import json
import os
import re
import subprocess
import sys

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.distributions import ROOT, Environment, our_requirements, write_wheel

BUILT_BY_NVIDIA = {"torch", "triton", "transformer-engine"}


def pins(*environments):
    text = "".join((ROOT / "requirements" / f"{name}.txt").read_text() for name in environments)
    found = re.findall(r"^([\w-]+)==(\S+)", text, re.MULTILINE)
    return {canonicalize_name(name): Version(version) for name, version in found}


def test_an_environment_pins_each_floor():
    pinned = pins("te-0.21.0", "te-floors", "oldest-base", "floors")
    for requirement in our_requirements() + our_requirements("gpu"):
        for floor in (each.version for each in requirement.specifier if each.operator == ">="):
            assert pinned[canonicalize_name(requirement.name)] == Version(Version(floor).base_version), requirement


def test_make_test_versions_runs_each_minor_release_of_megatron():
    (megatron,) = (requirement for requirement in our_requirements() if requirement.name == "megatron-core")
    admitted = {minor for minor in range(100) if megatron.specifier.contains(f"0.{minor}.99")}
    planned = subprocess.check_output(["make", "--dry-run", "test-versions"], cwd=ROOT, text=True)
    environments = re.findall(r"scripts/environment ([\w.-]+)", planned)
    assert {pins(name)["megatron-core"].minor for name in environments} == admitted


@pytest.mark.parametrize("triton", ["triton", "pytorch-triton"])
def test_pip_keeps_a_containers_torch_triton_and_transformer_engine(tmp_path, triton):
    container = Environment(tmp_path / "container")
    container.add("torch", "2.11.0a0+eb65b36.nv26.2")
    container.add(triton, "3.6.0+git9844da9")
    container.add("transformer-engine", "2.12.0.dev0+5671fd3")

    index = tmp_path / "index"
    base = our_requirements()
    gpu = our_requirements("gpu")
    ours = [*base, *(f'{requirement}; extra == "gpu"' for requirement in gpu)]
    write_wheel(index, "mcore-qwen35", "1", ours, extras=["gpu"])
    write_wheel(index, "megatron-core", "0.21.0", ["torch>=2.6.0"])
    write_wheel(index, "flash-linear-attention", "0.6.2")
    others = {requirement.name for requirement in base} - {"megatron-core"}
    for name in others | BUILT_BY_NVIDIA:
        write_wheel(index, name, "99")

    pip = [sys.executable, "-m", "pip", "--isolated", "--python", container.python, "--quiet"]
    install = ["install", "--dry-run", "--report", "-", "--no-index", "--find-links", index, "mcore-qwen35[gpu]"]
    environment = {"PIP_CONFIG_FILE": os.devnull}
    report = json.loads(subprocess.check_output([*pip, *install], env=environment))
    installed = {package["metadata"]["name"] for package in report["install"]}
    assert {"mcore-qwen35", "megatron-core", "flash-linear-attention"} <= installed
    assert not installed & BUILT_BY_NVIDIA
