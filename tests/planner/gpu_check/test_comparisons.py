"""The check's own reference must be right, and its bf16 comparison must be able to fail."""

import pytest
import torch

from harness.compare import assert_close
from harness.reference import Reference
from harness.tiny import ATTENTION, GDN, VOCABULARY, random_tensors, text_config, write_checkpoint
from mcore_qwen35.planner.gpu_check import parity
from mcore_qwen35.planner.gpu_check.reference import WholeModel
from mcore_qwen35.planner.gpu_check.samples import random_rows

CONFIG = text_config(layers=(GDN, ATTENTION), num_experts=4, num_experts_per_tok=4, linear_key_head_dim=32)
ROWS = random_rows([24, 3, 17], VOCABULARY)


def whole_model(dtype):
    model = WholeModel(CONFIG, dtype)
    model.load_state_dict(random_tensors(CONFIG))
    return model


def test_the_head_that_is_made_of_a_decoder_layer_equals_transformers_own_mtp_model(tmp_path):
    *losses, gradients = whole_model(torch.float32).gradients(ROWS, 0.3)
    *wanted, wanted_gradients = Reference(write_checkpoint(tmp_path, CONFIG, random_tensors(CONFIG))).gradients(
        ROWS, 0.3
    )
    assert losses == pytest.approx(wanted, rel=1e-6)
    assert_close(gradients, wanted_gradients, 1e-4)


def test_in_bf16_any_one_large_gradient_that_is_halved_fails_and_so_does_any_nan():
    def steps(gradients):
        return parity.Steps([1.0], {1: gradients})

    exact, narrow = (whole_model(dtype).gradients(ROWS, 0.1)[2] for dtype in (torch.float32, torch.bfloat16))
    assert parity.compare(steps(narrow), steps(exact), 0, steps(narrow)).passed
    assert not parity.compare(parity.Steps([torch.nan], {1: narrow}), steps(exact), 0, steps(narrow)).passed
    for name, gradient in narrow.items():
        for factor in (0.5, torch.nan) if gradient.numel() > 32 else (torch.nan,):
            spoilt = steps(narrow | {name: gradient * factor})
            assert not parity.compare(spoilt, steps(exact), 0, steps(narrow)).passed, name
