"""Decoding with DFlash2, against the dflash package's rounds and transformers' distribution."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from harness.commands import command, into, read_safetensors
from harness.decoding import decode
from harness.drafters import DFLASH, load_their_dflash2, their_rounds
from harness.reference import Reference
from harness.scenarios import merged, parallel
from harness.tiny import ATTENTION, GDN, write_rows

NEW = 12
_random = random.Random(2)
PROMPTS = [_random.choices(range(12), k=length) for length in (1, 7, 3, 19)]
SETTINGS = {"generate": {"max_new_tokens": NEW, "batch_size": 2, "prefill_tokens": 10}}


@pytest.fixture(scope="module")
def folder(base, trained, tmp_path_factory):
    """Our export of a drafter that trained from random weights."""
    output = tmp_path_factory.mktemp("dflash2")
    own = {
        "data": {"train": str(Path(trained["model"]["path"]).parent / "rows.jsonl"), "valid": None},
        "train": {"train_iters": 40, "micro_batch_size": 8},
        "optimizer": {"adam_eps": 1e-8},
        "dflash": {"version": 2, "block_size": 4, "num_hidden_layers": 2, "selector_top_k": 5},
    }
    command("train", base(), trained, DFLASH, own, into(output, export=True)).succeeded()
    return output / "dflash"


@pytest.fixture(scope="module")
def document(trained, folder):
    return merged(trained, SETTINGS, {"generate": {"drafter": str(folder)}})


def rounds_of(generations):
    return [(done.output, done.accepted) for done in generations]


def test_their_package_generates_with_our_export_in_our_rounds(trained, folder, document):
    assert "candidate_selector.predecessor_codebook" in read_safetensors(folder)
    reference, drafter = Reference(trained["model"]["path"]), load_their_dflash2(folder)
    whole, short = decode(document, parallel("Ett|ttm|L"), prompts=PROMPTS, cases=[{}, {"num_speculative_tokens": 2}])
    for generations, block_size in ((whole, None), (short, 3)):
        for done, prompt in zip(generations, PROMPTS, strict=True):
            output, theirs = their_rounds(drafter, reference.model, prompt, NEW, block_size)
            assert done.output == output and len(done.accepted) == len(theirs)
            # They cut the last round short at the end of the row, where we count as vLLM does.
            assert [1 + accepted for accepted in done.accepted[:-1]] == theirs[:-1]
    assert [done.output for done in whole] == [reference.greedy(prompt, NEW, None) for prompt in PROMPTS]

    # The selector matters here: without it, their package takes more rounds.
    drafter.candidate_selector.successor_codebook.weight.data.zero_()
    unselected = sum(len(their_rounds(drafter, reference.model, prompt, NEW)[1]) for prompt in PROMPTS)
    assert sum(len(done.accepted) for done in whole) < unselected


def test_greedy_and_sampled_drafts_give_the_same_rounds_in_any_layout(document):
    cases = [{}, {"temperature": 1.0, "draft_sample_method": "probabilistic"}]
    alone = decode(document, {"generate": {"batch_size": 1}}, prompts=PROMPTS, cases=cases)
    spread = decode(document, parallel("Et|tt|tm|L", pp=2, tp=2), prompts=PROMPTS, cases=cases)
    assert list(map(rounds_of, spread)) == list(map(rounds_of, alone))


@torch.no_grad()
def test_sampled_drafts_leave_the_distribution_as_it_is_and_are_accepted_as_theirs_would_be(trained, folder, document):
    count, prompt, temperature, top_k = 1500, PROMPTS[1], 1.3, 3
    sampling = {"temperature": temperature, "top_k": top_k, "draft_sample_method": "probabilistic"}
    own = {"generate": sampling | {"max_new_tokens": 5, "batch_size": count, "prefill_tokens": 2048}}
    (generations,) = decode(document, own, prompts=[prompt] * count)
    target = Reference(trained["model"]["path"]).model

    def next_tokens(outputs):
        logits, tokens = target(torch.tensor([[*prompt, *output] for output in outputs])).logits[:, -1].topk(top_k)
        return torch.zeros(len(outputs), 96).scatter(1, tokens, (logits / temperature).softmax(-1))

    shares = {(): 1.0}
    for _ in range(4):
        shares = {
            (*output, token): shares[output] * share
            for output, row in zip(shares, next_tokens(list(shares)).tolist(), strict=True)
            for token, share in enumerate(row)
            if share
        }
    counts = Counter(tuple(done.output[:4]) for done in generations)
    assert counts.keys() <= shares.keys() and {done.accepted[0] for done in generations} == {0, 1, 2, 3}
    chi_squared = sum((counts[output] - count * share) ** 2 / (count * share) for output, share in shares.items())
    assert torch.special.gammaincc(torch.tensor((len(shares) - 1) / 2), torch.tensor(chi_squared / 2)) > 0.001

    drafter = load_their_dflash2(folder)
    states = target(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    context = torch.cat([states[layer + 1] for layer in drafter.target_layer_ids], dim=-1)
    expected = 0
    for anchor, times in Counter(done.output[0] for done in generations).items():
        block = F.pad(torch.tensor([[anchor]]), (0, 3), value=drafter.mask_token_id)
        embeddings = target.get_input_embeddings()(block)
        hidden = drafter(torch.arange(len(prompt) + 4)[None], noise_embedding=embeddings, target_hidden=context)
        _, candidates, q = drafter.propose(hidden[:, 1:], block[:, 0], target.lm_head, temperature)
        expected += times * torch.minimum(next_tokens([[anchor]])[0, candidates[0, 0]], q[0, 0]).sum() / count
    accepted = sum(done.accepted[0] > 0 for done in generations) / count
    assert abs(accepted - expected) < 4 * (expected * (1 - expected) / count).sqrt()


@pytest.mark.gpu
def test_a_run_in_bf16_decodes_with_its_checkpoints_drafter_on_a_gpu(base, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS[:2]])
    own = {
        "model": {"dtype": "bf16"},
        "data": {"valid": None},
        "train": {"train_iters": 1, "global_batch_size": 1},
        "dflash": {"version": 2, "block_size": 3, "num_hidden_layers": 1},
        "generate": {"prompts": str(prompts), "max_new_tokens": 4, "stop_token_ids": []},
    }
    run = merged(base(layers=(GDN, ATTENTION)), DFLASH, own, into(tmp_path / "run"))
    assert "selector_top_k 16" in command("train", run).succeeded().out
    for method in ("greedy", "probabilistic"):
        keys = {"temperature": 1.0, "draft_sample_method": method, "output_dir": str(tmp_path / method)}
        summary = json.loads(command("generate", run, {"generate": keys}, arguments=["--json"]).succeeded().out)
        assert len(summary["accepted_per_position"]) == 2
