"""Triton kernels for the work between a decoder layer's GEMMs. Each is imported at its first use, as it needs Triton.

A kernel reads its inputs in place from a projection's output, computes in fp32, and saves nothing but its inputs.
A weight's gradient is written in parts, one for each program, and then summed, so it is the same in every run.
"""

import importlib
from typing import Any

MODULES = {
    "gdn_inputs": "before_delta_rule",
    "gated_rms_norm": "gated_norm",
    "attention_inputs": "before_attention",
    "shared_gate": "shared_expert",
}


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(name)
    kernel = getattr(importlib.import_module(f"{__name__}.{MODULES[name]}"), name)
    globals()[name] = kernel
    return kernel
