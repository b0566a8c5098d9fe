"""Puts what ranks hold together into whole tensors, and compares them."""

import pytest
import torch

from harness.scenarios import without_times
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.table import hugging_face_shapes


def assemble(parts):
    """Whole tensors by key. Nothing may be missing, and all copies of an element must be equal to the bit."""
    shapes = {}
    for key, box, _ in parts:
        ends = tuple(map(sum, zip(*box, strict=True)))
        shapes[key] = tuple(map(max, shapes.get(key, ends), ends))
    whole = {key: torch.full(shape, torch.nan) for key, shape in shapes.items()}
    for key, box, values in parts:
        place = whole[key][box.inside(Box.whole(shapes[key]))]
        assert (place.isnan() | (place == values)).all(), f"copies of {key} differ"
        place.copy_(values)
    assert not [key for key, tensor in whole.items() if tensor.isnan().any()]
    return whole


def with_hugging_face_names(tensors, table):
    assert tensors.keys() == table.keys()
    named = {name: torch.full(shape, torch.nan) for name, shape in hugging_face_shapes(table).items()}
    for key, entry in table.items():
        whole = Box.whole(entry.shape)
        for part, name, theirs in entry.links(whole):
            named[name][theirs.inside(Box.whole(named[name].shape))] = tensors[key][part.inside(whole)]
    return named


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected magnitude."""
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).abs().max() / expected.abs().max().clamp(min=1e-30))


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    errors = {key: relative_error(actual[key], expected[key]) for key in expected}
    assert not {key: error for key, error in errors.items() if not error <= tolerance}


def _numbers(row):
    return {name: value for name, value in without_times(row).items() if value is not None}


def assert_same_training(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual.metrics, expected.metrics, strict=True):
        assert _numbers(ours) == pytest.approx(_numbers(theirs), rel=tolerance)
    assert _numbers(actual.validation or {}) == pytest.approx(_numbers(expected.validation or {}), rel=tolerance)
    assert_close(assemble(actual.gradients), assemble(expected.gradients), tolerance)
    assert_close(assemble(actual.weights), assemble(expected.weights), tolerance)
