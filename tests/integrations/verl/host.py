"""Ranks that have imported verl, which has found our plugin through the entry point in setup.cfg."""

import configparser
import importlib
import importlib.util
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from harness import adam
from harness.forking import on_ranks_after

WITH_VERL = [
    pytest.mark.te,
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="runs in the verl environment"),
]
ROOT = Path(__file__).parents[3]


def declare_entry_points(folder):
    """Writes the part of an installed package's metadata that verl reads."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    metadata = Path(folder) / "mcore_qwen35-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mcore-qwen35\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[verl.plugins]{setup['options.entry_points']['verl.plugins']}\n")


def _prepare():
    from harness.device import hide

    hide("fla")  # Its kernels take seconds for each layer in Triton's interpreter.
    os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with tempfile.TemporaryDirectory() as folder:
        declare_entry_points(folder)
        sys.path.append(folder)
        importlib.import_module("verl")
    for name in ("verl.trainer.sft_trainer", "verl.workers.engine", "transformers.models.qwen3_5_moe"):
        importlib.import_module(name)


on_ranks = partial(on_ranks_after, _prepare)


def join_world():
    from verl.utils.distributed import initialize_global_process_group

    from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE

    place = f"rank={os.environ['RANK']}&world_size={os.environ['WORLD_SIZE']}"
    os.environ |= {"LOCAL_RANK": "0", "DIST_INIT_METHOD": f"{os.environ[RENDEZVOUS_VARIABLE]}?{place}"}
    initialize_global_process_group(timeout_second=120)


def compose(name, overrides):
    """One of verl's own configs, with a command line's overrides."""
    import hydra

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose(name, overrides)


def under(prefix, **values):
    return [f"++{prefix}.{name.replace('__', '.')}={value}" for name, value in values.items()]


def adam_overrides(prefix, clip=0):
    betas = str(list(adam.BETAS)).replace(" ", "")
    values = {"lr": adam.LR, "betas": betas, "weight_decay": 0, "clip_grad": clip}
    return under(prefix, override_optimizer_config__adam_eps=adam.EPSILON, **values)


def pipeline(layout):
    return {"pipeline_model_parallel_size": layout.count("|") + 1, "pipeline_model_parallel_layout": f"'{layout}'"}
