import functools
import json

import pytest

from harness.scenarios import merged
from harness.stores import DFLASH, capture, trained


@pytest.fixture(scope="session")
def small(base):
    """A short run of the tiny MoE."""
    return merged(base(), {"train": {"global_batch_size": 4, "micro_batch_size": 2, "check_kernels": False}})


@pytest.fixture(scope="session")
def store(small, tmp_path_factory):
    """It holds what DFlash reads, and so also what the MTP head does. No test may change it."""
    folder = tmp_path_factory.mktemp("store")
    capture(folder, small, DFLASH).succeeded()
    return folder


@pytest.fixture(scope="session")
def run_once(tmp_path_factory):
    """`run_once(*documents)`: the folder of that run, trained and exported once."""
    cached = functools.cache(lambda text: trained(tmp_path_factory.mktemp("run"), json.loads(text)))
    return lambda *documents: cached(json.dumps(merged(*documents), sort_keys=True))


@pytest.fixture(scope="session")
def transformers_states(small, rows):
    """For each row: the residual stream after 0, 1, ... layers, and the last of those after the final norm."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(small["model"]["path"], dtype=torch.float32).model
    before_norm = []
    model.norm.register_forward_pre_hook(lambda module, arguments: before_norm.append(arguments[0]))
    states = []
    for row in rows:
        with torch.no_grad():
            output = model(torch.tensor([row["input_ids"]]), output_hidden_states=True, use_cache=False)
        residuals = torch.cat([*output.hidden_states[:-1], before_norm.pop()])
        states.append((residuals, output.last_hidden_state[0]))
    return states
