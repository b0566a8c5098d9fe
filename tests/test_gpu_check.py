"""The GPU check's bf16 comparison is the only one that reaches the GPU's own kernels, so it must be able to fail."""

import torch

from benchmarks.gpu_cases import SMALL
from benchmarks.gpu_parity import bf16_limits, worst_tensor
from tests.support.reference import Reference
from tests.support.tiny import ragged_rows, random_tensors, write_checkpoint


def test_any_one_gradient_that_is_halved_or_not_finite_fails_it(tmp_path):
    model, rows = write_checkpoint(tmp_path, SMALL, random_tensors(SMALL)), ragged_rows(2, longest=64)
    exact, narrow = (Reference(model, dtype).gradients(rows, 0.1)[2] for dtype in (torch.float32, torch.bfloat16))
    limits = bf16_limits(narrow, exact)
    for name in exact:
        for factor in (0.5, torch.nan):
            assert worst_tensor({name: narrow[name] * factor}, {name: exact[name]}, limits)[1] > limits[name], name
