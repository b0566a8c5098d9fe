import functools
import importlib.metadata
import json
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")
# Ranks share the cores with this process, whose threads would otherwise spin while they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from harness import scenarios, tiny
from harness.device import HAS_TE, ON_VIRTUAL_GPU

ROOT = Path(__file__).parent.parent
# The fork server imports harness.preload by this path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run what tests/long.txt lists")


def _listed_in(name):
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return tuple(line for line in lines if line and not line.startswith("#"))


def pytest_collection_modifyitems(config, items):
    slow = _listed_in("slow.txt")
    long = () if config.getoption("--long") else _listed_in("long.txt")
    for item in items:
        if item.nodeid.startswith(slow):
            item.add_marker(pytest.mark.slow)
        if item.nodeid.startswith(long):
            item.add_marker(pytest.mark.skip(reason="too long for CI: pass --long"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("te") and not HAS_TE:
        pytest.skip("needs Transformer Engine: make test-te")
    # On Hopper, release 0.5 has the delta rule's backward pass only through tilelang, which has no stand-in.
    if item.get_closest_marker("fla") and importlib.metadata.version("flash-linear-attention").startswith("0.5"):
        pytest.skip("needs flash-linear-attention 0.6: make test-te")
    if item.get_closest_marker("gpu") and not ON_VIRTUAL_GPU:
        pytest.skip("runs on the virtual GPU: make test-gpu")


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the released configs and tensor listings are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder(moe=..., tied=..., layers=...)`"""
    return functools.cache(lambda **options: tiny.write_model(tmp_path_factory.mktemp("model"), **options))


@pytest.fixture(scope="session")
def rows():
    return tiny.ragged_rows(60)


@pytest.fixture(scope="session")
def base(tmp_path_factory, model_folder, rows):
    """`base(**model options)`: a run in fp32 over ragged rows, in file order."""
    folder = tmp_path_factory.mktemp("data")
    train, valid = tiny.write_rows(folder / "train.jsonl", rows), tiny.write_rows(folder / "valid.jsonl", rows[:5])

    def document(**options):
        return {
            "model": {"path": str(model_folder(**options)), "dtype": "float32", "backend": "torch"},
            "mtp": {"loss_scaling_factor": 0.3},
            "data": {
                "train": str(train),
                "valid": str(valid),
                "seq_length": tiny.SEQ,
                "shuffle": False,
                "packing": False,
            },
            "train": {"train_iters": 3, "global_batch_size": 8},
            # Adam with a tiny epsilon turns rounding noise in a gradient near zero into a whole step.
            "optimizer": {"lr": 1e-2, "adam_eps": 1e-3, "weight_decay": 0.1, "clip_grad": 0.5},
            "megatron": {"moe_aux_loss_coeff": 0.02},
            "output": {"dir": str(folder / "out")},
        }

    return document


@pytest.fixture(scope="session")
def one_rank():
    """`one_rank(*documents)`: the outcome on a single rank, trained once."""
    cached = functools.cache(lambda text, steps: scenarios.train(json.loads(text), steps=steps))
    return lambda *documents, steps=3: cached(json.dumps(scenarios.merged(*documents), sort_keys=True), steps)
