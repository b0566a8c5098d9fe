"""Imported once by the process that every test rank is forked from, so that a rank starts in milliseconds."""

import gc
import importlib
import os
import pkgutil

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

from harness.device import start_test_device

start_test_device()

import mcore_qwen35

for module in pkgutil.walk_packages(mcore_qwen35.__path__, "mcore_qwen35."):
    if ".integrations" not in module.name and ".stand_ins" not in module.name:
        importlib.import_module(module.name)
for name in ("pytest", "harness.scenarios", "torch.testing._internal.distributed.fake_pg"):
    importlib.import_module(name)
# What images and DFlash import as they are first used.
for name in ("qwen3.modeling_qwen3", "qwen3_5.modeling_qwen3_5", "qwen2_vl.image_processing_pil_qwen2_vl"):
    importlib.import_module(f"transformers.models.{name}")
# A collection in a rank would write to, and so copy, every page of these imports.
gc.freeze()
