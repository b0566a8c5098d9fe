"""z-lab's dflash package, as the reference that we didn't write."""

import math
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from harness.tiny import VOCABULARY

DFLASH = {"train": {"trainable": "dflash"}}
# What published drafters have and ours don't.
AS_PUBLISHED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 5,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16},
    "max_position_embeddings": 64,
}


DFLASH2_SIZES = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 20}


def their_class(version=1):
    model = pytest.importorskip("dflash.model", reason="pip install --no-deps -r requirements/references.txt")
    return model.DFlash2DraftModel if version == 2 else model.DFlashDraftModel


def write_their_drafter(folder, target_layer_ids=(2, 0), block_size=4, version=1, **changes):
    """Random, and saved by their code."""
    from transformers import Qwen3Config

    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8, "num_target_layers": 4}
    own = {"mask_token_id": 7, "target_layer_ids": list(target_layer_ids), "block_size": block_size}
    own |= DFLASH2_SIZES if version == 2 else {}
    drafter = their_class(version)(Qwen3Config(**sizes | changes, dflash_config=own))
    generator = torch.Generator().manual_seed(0)
    for parameter in drafter.parameters():
        parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator) + (parameter.dim() == 1)
    drafter.save_pretrained(folder)
    return folder


def load_their_dflash2(folder):
    """Their loader takes the codebooks by their published names, and their own `save_pretrained` adds `.weight`."""
    is_published = "candidate_selector.successor_codebook" in load_file(folder / "model.safetensors")
    options = {} if is_published else {"key_mapping": {}}
    drafter, report = their_class(2).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return drafter


def served_loss(drafter, target, rows, gamma, loss):
    """Every block drafted by itself, from the context before its anchor, as their `spec_generate` does."""
    total = weights = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), row["labels"]
        with torch.no_grad():
            output = target(ids, output_hidden_states=True, use_cache=False)
        context = torch.cat([output.hidden_states[layer + 1] for layer in drafter.target_layer_ids], dim=-1)
        for anchor in (at for at in range(1, len(labels) - 1) if labels[at + 1] != -100):
            block = F.pad(ids[:, anchor : anchor + 1], (0, drafter.block_size - 1), value=drafter.mask_token_id)
            drafted = drafter(
                target_hidden=context[:, :anchor],
                noise_embedding=target.get_input_embeddings()(block).detach(),
                position_ids=torch.arange(anchor + drafter.block_size)[None],
            )
            logits = F.linear(drafted[0], target.lm_head.weight.detach()).log_softmax(-1)
            accepted = 1
            for slot, label in enumerate(labels[anchor + 1 : anchor + drafter.block_size], start=1):
                if label != -100:
                    wanted, weight = output.logits[0, anchor + slot - 1].softmax(-1), math.exp((1 - slot) / gamma)
                    accepted = accepted * torch.minimum(logits[slot].exp(), wanted).sum()
                    kl = F.kl_div(logits[slot], wanted, reduction="sum")
                    total += weight * {"cross_entropy": -logits[slot, label], "kl": kl, "tv": 1 - accepted}[loss]
                    weights += weight
    return total / weights


def their_rounds(drafter, target, prompt, new_tokens, block_size=None):
    """Their greedy output, and how many tokens each round gives."""
    from dflash import model
    from transformers import DynamicCache

    def cache(config):
        """Theirs keeps no history of GDN's state, which transformers needs to roll a rejected draft back."""
        made = DynamicCache(config=config)
        made.activate_past_recording(recurrent_states_to_keep=drafter.block_size)
        return made

    with mock.patch.multiple(model, _cuda_time=time.perf_counter, _make_cache=cache):
        ids, options = torch.tensor([prompt]), {"block_size": block_size, "return_stats": True}
        done = model.dflash_generate(drafter, target, ids, new_tokens, None, **options)
    return done.output_ids[0, len(prompt) :].tolist(), done.acceptance_lengths
