import random

import numpy as np
import pytest

from mcore_qwen35.trainer.decoding.prefill import MAX_SAVED, pieces


def computed(prompts, longest):
    """Plays the pieces on lists of tokens, in place of caches."""
    saved, finished, total = {}, {}, 0
    for piece in pieces([np.array(prompt, np.int32) for prompt in prompts], longest, reuse=True):
        prompt = prompts[piece.prompt]
        # A state stands for its tokens and, in the MTP head, for the one after them.
        assert (prompt[:1] if piece.source is None else saved[piece.source]) == prompt[: piece.start + 1]
        assert 0 < piece.stop - piece.start <= longest
        total += piece.stop - piece.start
        if piece.target is None:
            assert finished.setdefault(piece.prompt, piece) is piece and piece.stop == len(prompt)
        else:
            assert piece.target <= MAX_SAVED and piece.stop < len(prompt)
            saved[piece.target] = prompt[: piece.stop + 1]
    assert len(finished) == len(prompts)
    return total


@pytest.mark.parametrize("seed", range(20))
def test_every_prompt_goes_on_from_a_state_of_its_own_beginning(seed):
    generator, prompts = random.Random(seed), [[0]]
    for _ in range(40):
        parent = generator.choice(prompts[-3:] if seed % 2 else prompts)
        cut = generator.choice([len(parent), generator.randint(1, len(parent))])
        prompts.append(parent[:cut] + generator.choices(range(300), k=generator.choice([0, 1, 5, 40])))
    assert computed(prompts, generator.choice([1, 7, 64])) < sum(map(len, prompts))


def test_each_branch_of_the_tree_is_computed_once():
    system, tasks = [1] * 100, [[2] * 50, [3] * 50]
    prompts = [system + task + [question] * 10 for question in (4, 5, 6) for task in tasks]
    # Each branch begins a token early.
    assert computed(prompts, 32) == 99 + 2 * 50 + 6 * 11
