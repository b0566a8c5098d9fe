"""Ranks that have mcore-bridge, and ms-swift where it is installed. They are forked from one that imported them."""

import functools
import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from harness import ranks

HAS_SWIFT = importlib.util.find_spec("swift") is not None
# make test-te runs this folder in two environments. Each test runs in one of them.
WITH_SWIFT = [pytest.mark.te, pytest.mark.skipif(not HAS_SWIFT, reason="runs in the ms-swift environment")]
WITHOUT_SWIFT = [pytest.mark.te, pytest.mark.skipif(HAS_SWIFT, reason="runs in the te environment")]


def _prepare():
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "LOG_LEVEL": "ERROR", "TQDM_DISABLE": "1"}
    from tests.integrations.stand_ins import stand_in_for_gdn_kernels

    stand_in_for_gdn_kernels()
    swift = ("swift.megatron.pipelines.train.sft", "swift.megatron.trainers.trainer") if HAS_SWIFT else ()
    for name in ("mcore_bridge.model", "transformers.models.qwen3_5.modeling_qwen3_5", *swift):
        importlib.import_module(name)
    # Leaves what is loaded out of the collections that mcore-bridge asks for, and so shared between the ranks.
    importlib.import_module("gc").freeze()
    ranks.CONTEXT = multiprocessing.get_context("fork")


@functools.cache
def _host():
    return ProcessPoolExecutor(1, ranks.CONTEXT, initializer=_prepare)


def on_ranks(count, function, *arguments):
    return _host().submit(ranks.on_ranks, count, function, *arguments, timeout=300).result()


def on_one_rank(function, *arguments):
    return on_ranks(1, function, *arguments)[0]
