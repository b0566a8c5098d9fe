"""The offline bundle's scripts, with stand-ins for the wheels that `make bundle` downloads."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import packaging
import pytest
from packaging.utils import canonicalize_name

from harness.distributions import ROOT, Environment, our_requirements, write_wheel

REQUIRES = ["torch>=2.11.0a0", "megatron-core>=0.16.1", "rich>=13", "pyarrow", 'flash-linear-attention; extra == "gpu"']
MAIN = """
import importlib.metadata, json, sys

def main():
    versions = {each.name: importlib.metadata.version(each.name) for each in importlib.metadata.distributions()}
    print(json.dumps({"arguments": sys.argv[1:], "versions": versions}))
    sys.exit(7)
"""


@pytest.fixture
def bundle(tmp_path):
    folder = shutil.copytree(ROOT / "scripts" / "bundle", tmp_path / "a bundle")
    wheels = folder / "wheels"
    write_wheel(wheels, "mcore-qwen35", "1", REQUIRES, ["gpu"], {"mcore_qwen35/cli/main.py": MAIN})
    write_wheel(wheels, "megatron-core", "0.21.0", ["torch"])
    write_wheel(wheels, "flash-linear-attention", "0.6.2", ["fla-core"])
    write_wheel(wheels, "fla-core", "0.6.2", ['triton; extra == "cuda"'])
    write_wheel(wheels, "rich", "15", ["mdurl"])
    write_wheel(wheels, "mdurl", "1")
    sources = Path(packaging.__file__).parent.glob("*.py")
    write_wheel(wheels, "packaging", "26", modules={f"packaging/{path.name}": path.read_text() for path in sources})
    return folder


@pytest.fixture
def container(tmp_path):
    environment = Environment(tmp_path / "container")
    environment.add("torch", "2.11.0a0+abc", requires=["triton==3.6.0"])
    return environment


def gpu_check(bundle, container, *arguments, **variables):
    environment = {"PATH": os.defpath, "PYTHON": str(container.python), **variables}
    return subprocess.run([bundle / "gpu-check", *arguments], env=environment, capture_output=True, text=True)


def test_it_adds_only_what_is_absent_and_runs_the_check(bundle, container):
    container.add("rich", "13.9")
    files_before = sorted(container.site_packages.rglob("*"))
    result = gpu_check(bundle, container, "--only", "two words")
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == {
        "arguments": ["gpu-check", "--only", "two words"],
        "versions": {
            "torch": "2.11.0a0+abc",
            "rich": "13.9",
            "mcore-qwen35": "1",
            "megatron-core": "0.21.0",
            "flash-linear-attention": "0.6.2",
            "fla-core": "0.6.2",
        },
    }
    assert "warning: no pyarrow" in result.stderr
    assert sorted(container.site_packages.rglob("*")) == files_before


def test_its_own_release_goes_ahead_of_one_that_is_too_old(bundle, container):
    container.add("megatron-core", "0.15.0")
    result = gpu_check(bundle, container)
    assert json.loads(result.stdout)["versions"]["megatron-core"] == "0.21.0"
    assert "megatron-core 0.21.0, ahead of the machine's 0.15.0" in result.stderr


def test_a_second_run_leaves_the_packages_alone_unless_the_wheels_have_changed(bundle, container):
    gpu_check(bundle, container)
    marker = bundle / "packages" / "marker"
    marker.touch()
    assert gpu_check(bundle, container, PYTHONPATH=str(bundle / "packages")).returncode == 7
    assert marker.exists()

    for wheel in bundle.glob("wheels/fla*"):
        wheel.unlink()
    result = gpu_check(bundle, container)
    assert "fla-core" not in json.loads(result.stdout)["versions"]
    assert "GDN runs on the torch kernels" in result.stderr


def test_what_neither_side_has_is_refused_before_anything_is_unpacked(bundle, tmp_path):
    old_container = Environment(tmp_path / "old")
    old_container.add("torch", "2.8.0")
    next(bundle.glob("wheels/megatron*")).unlink()
    write_wheel(bundle / "wheels", "megatron-core", "0.21.0", tag="cp27-cp27m-win32")
    result = gpu_check(bundle, old_container)
    assert result.returncode == 2
    assert "megatron-core>=0.16.1 (found: none), torch" in result.stderr
    assert "(found: 2.8.0)" in result.stderr
    assert not (bundle / "packages").exists()


def test_it_packs_each_of_our_requirements_but_the_large_ones():
    lines = (ROOT / "requirements" / "bundle.txt").read_text().splitlines()
    packed = {canonicalize_name(line.partition("==")[0]) for line in lines}
    required = {canonicalize_name(each.name) for each in our_requirements() + our_requirements("gpu")}
    assert required - packed == {"torch", "numpy", "pyarrow", "transformer-engine"}
