"""Ranks that have mcore-bridge, and ms-swift where it is installed. They are forked from one that imported them."""

import functools
import importlib
import importlib.util
import os

import pytest

from harness.forking import on_ranks_after
from mcore_qwen35.integrations.mcore_bridge.releases import let_ms_swift_import

HAS_SWIFT = importlib.util.find_spec("swift") is not None
# make test-te runs this folder in two environments. Each test runs in one of them.
WITH_SWIFT = [pytest.mark.te, pytest.mark.skipif(not HAS_SWIFT, reason="runs in the ms-swift environment")]
WITHOUT_SWIFT = [pytest.mark.te, pytest.mark.skipif(HAS_SWIFT, reason="runs in the te environment")]


def _prepare():
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "LOG_LEVEL": "ERROR", "TQDM_DISABLE": "1"}
    from tests.integrations.stand_ins import stand_in_for_gdn_kernels

    stand_in_for_gdn_kernels()
    let_ms_swift_import()
    swift = ("swift.megatron.pipelines.train.sft", "swift.megatron.trainers.trainer") if HAS_SWIFT else ()
    for name in ("mcore_bridge.model", "transformers.models.qwen3_5.modeling_qwen3_5", *swift):
        importlib.import_module(name)


on_ranks = functools.partial(on_ranks_after, _prepare)


def on_one_rank(function, *arguments):
    return on_ranks(1, function, *arguments)[0]
