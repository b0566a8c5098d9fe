import random

import pytest
import torch

from mcore_qwen35.weights.hf.boxes import Box


@pytest.mark.parametrize("seed", range(5))
def test_flat_ranges_and_blocks_hold_the_elements_in_order(seed):
    generator = random.Random(seed)
    for _ in range(200):
        shape = tuple(generator.randint(1, 5) for _ in range(generator.randint(1, 4)))
        box = Box(tuple(generator.randrange(3) for _ in shape), shape)
        values = torch.arange(box.size).view(shape)
        start, stop = sorted(generator.randint(0, box.size) for _ in range(2))
        for parts, expected in ((box.flat_range(start, stop), range(start, stop)), (box.blocks(7), range(box.size))):
            assert [value for part in parts for value in values[part.inside(box)].flatten().tolist()] == list(expected)
        assert max(block.size for block in box.blocks(7)) <= 7
