"""Decoding against transformers: its greedy output, a replay of vLLM's drafting, and its sampling distribution."""

import random
from collections import Counter
from itertools import product

import pytest
import torch

from harness.compare import relative_error
from harness.decoding import decode, decode_here
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.scenarios import merged, parallel, start_trainer
from harness.tiny import ATTENTION, GDN, write_rows
from mcore_qwen35.layout.placement import mtp_hiddens


def prompts_from(seed):
    """Four prompts of their own, and four that share a beginning."""
    generator = random.Random(seed)
    shared = generator.choices(range(12), k=37)
    return [
        *(generator.choices(range(12), k=length) for length in (1, 2, 70, 5)),
        *(shared[:size] + generator.choices(range(12), k=own) for size, own in ((37, 0), (19, 4), (37, 3), (37, 0))),
    ]


NEW, STOP, PROMPTS = 10, 7, prompts_from(1)
SETTINGS = {"generate": {"max_new_tokens": NEW, "stop_token_ids": [STOP], "batch_size": 3, "prefill_tokens": 66}}
# Every number of drafts, and every combination of the two switches.
CASES = [
    {"num_speculative_tokens": drafts, "overlap": drafts % 2 == 1, "prefix_reuse": drafts in (1, 2, 5)}
    for drafts in range(6)
]
versions = pytest.mark.versions


def candidates(reference):
    for prompts in map(prompts_from, range(1, 41)):
        endless = [reference.greedy(prompt, NEW + 5, None) for prompt in prompts]
        # Only the three tokens that come nearest to ending half of the rows are tried.
        for stop in sorted(range(12), key=lambda token: abs(sum(token in row[:NEW] for row in endless) - 4.4))[:3]:
            outputs = [output[: [*output[: NEW - 1], stop].index(stop) + 1] for output in endless]
            rows = [
                (output, reference.accepted_in_each_round(prompt, continuation, len(output), 5))
                for prompt, continuation, output in zip(prompts, endless, outputs, strict=True)
            ]
            yield prompts, stop, rows


@pytest.fixture(scope="module")
def expected(trained):
    """Prompts and a stop token; and each output, with the drafts accepted in each round for each number of drafts.

    The trained model differs with the CPU's rounding, so prompts that hold every case are searched for.
    """
    for prompts, stop, rows in candidates(Reference(trained["model"]["path"])):
        if (
            {accepted for _, rounds in rows for accepted in rounds[3]} == {0, 1, 2, 3}
            and {output[-1] == stop for output, _ in rows} == {True, False}
            and any(out[-1] == stop and 1 + sum(rounds[5]) + len(rounds[5]) > len(out) for out, rounds in rows)
        ):
            return prompts, stop, rows
    pytest.fail("No prompts hold every number of accepted drafts, both ways to end, and an end inside a draft.")


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"layout": "Ett|tt|mL"},
        {"layout": "Etttt|m|L"},
        {"tp": 2},
        pytest.param({"layout": "Ett|tt|m|L", "pp": 2, "tp": 2, "ep": 2}, marks=versions),
    ],
    ids=str,
)
def test_output_and_acceptance_are_transformers_in_every_layout(trained, expected, sizes):
    prompts, stop, rows = expected
    ending = {"generate": {"stop_token_ids": [stop]}}
    found = decode(trained, SETTINGS, ending, parallel(**sizes), prompts=prompts, cases=CASES)
    for drafts, generations in enumerate(found):
        assert [done.output for done in generations] == [output for output, _ in rows]
        assert [done.accepted for done in generations] == [rounds[drafts] for _, rounds in rows]
    computed = [sum(done.computed for done in generations) for generations in found]
    assert computed[3] == sum(map(len, prompts)) >= computed[5] + 18 + 2 * 36


@pytest.mark.parametrize(
    ("options", "sizes", "drafter"),
    [
        ({"moe": False, "tied": True}, {"layout": "E|ttttm||L"}, "mtp"),
        ({"tied": True, "layers": (ATTENTION, GDN, ATTENTION, GDN)}, {"layout": "Etttt|m|L"}, "none"),
        ({}, {"tp": 4, "etp": 2}, "mtp"),
        ({}, {"ep": 2, "cp": 2, "world": 4}, "mtp"),
    ],
    ids=str,
)
def test_untrained_models_whose_drafts_are_all_rolled_back(base, options, sizes, drafter):
    document = merged(base(**options), SETTINGS, {"generate": {"drafter": drafter, "prefill_tokens": 16}})
    (generations,) = decode(document, parallel(**sizes), prompts=PROMPTS[3:7])
    reference = Reference(document["model"]["path"])
    assert [done.output for done in generations] == [reference.greedy(prompt, NEW, [STOP]) for prompt in PROMPTS[3:7]]


def test_in_bfloat16_each_token_is_one_that_transformers_finds_all_but_the_likeliest(base):
    document = merged(base(moe=False), SETTINGS, {"model": {"dtype": "bfloat16"}})
    (generations,) = decode(document, prompts=PROMPTS)
    reference = Reference(document["model"]["path"])
    for prompt, done in zip(PROMPTS, generations, strict=True):
        logits = reference.model(torch.tensor([prompt + done.output])).logits[0, len(prompt) - 1 : -1]
        # The logits spread over about 4, and bf16 keeps 8 bits of each term.
        assert (logits.amax(-1) - logits[range(len(logits)), done.output]).max() < 0.1


def _recorded_drafts(document, prompt):
    from mcore_qwen35.trainer.decoding.sampling import DraftPicker

    logits, pick = [], DraftPicker.__call__

    def recording(picker, hidden):
        logits.append(hidden[0, 0] @ picker._stage.output_weight.T)
        return pick(picker, hidden)

    DraftPicker.__call__ = recording
    ((generation,),) = decode_here(document, [prompt], [{}])
    return generation, torch.stack(logits).clone().unflatten(0, (-1, 3))


def _training_logits(document):
    trainer, data = start_trainer(document)
    (stage,), (inputs,) = trainer.stages, trainer.pipeline.inputs(data.train, 0, repeat=True)
    states = stage.hidden_states(inputs)
    return torch.stack([states[name] @ stage.output_weight.T for name in mtp_hiddens(3)], dim=2).detach()


def test_each_training_step_has_the_logits_of_that_draft_step(trained, tmp_path):
    prompt = PROMPTS[3]
    generation, drafted = on_one_rank(_recorded_drafts, merged(trained, {"generate": {"max_new_tokens": NEW}}), prompt)
    known, rows = len(prompt) + 1, []
    for accepted, logits in zip(generation.accepted, drafted, strict=False):
        rows.append({"input_ids": (prompt + generation.output)[:known] + logits.argmax(-1).tolist()})
        known += 1 + accepted
    data = {"train": str(write_rows(tmp_path / "rows.jsonl", rows)), "seq_length": 32, "shuffle": False}
    batch = {"micro_batch_size": len(rows), "global_batch_size": len(rows)}
    options = {"data": data | {"packing": False}, "train": batch, "mtp": {"num_steps": 3}, "output": {"dir": tmp_path}}
    taught = on_one_rank(_training_logits, merged(trained, options))
    assert len(rows) > 2
    for index, row in enumerate(rows):
        assert relative_error(taught[len(row["input_ids"]) - 5, index], drafted[index]) < 1e-5


@torch.no_grad()
def _exact_distribution(reference, prompt, length, temperature, top_k, top_p, presence_penalty):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    found = {(): 1.0}
    for _ in range(length):
        outputs = list(found)
        logits = reference.model(torch.tensor([[*prompt, *output] for output in outputs])).logits[:, -1]
        for row, output in zip(logits, outputs, strict=True):
            row[list(set(output))] -= presence_penalty
        for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
            logits = warp(None, logits)
        found = {
            (*output, token): found[output] * share
            for output, row in zip(outputs, logits.softmax(-1).tolist(), strict=True)
            for token, share in enumerate(row)
            if share
        }
    return found


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_drafts_leave_the_sampled_distribution_as_it_is(trained, method):
    drawing = {"temperature": 1.3, "top_k": 3, "top_p": 0.8, "presence_penalty": 0.6}
    count, prompt = 1500, PROMPTS[4][:20]
    settings = {"generate": drawing | {"max_new_tokens": 4, "batch_size": 1000, "draft_sample_method": method}}
    (generations,) = decode(trained, settings, prompts=[prompt] * count)
    shares = _exact_distribution(Reference(trained["model"]["path"]), prompt, 4, **drawing)
    counts = Counter(tuple(done.output) for done in generations)
    assert counts.keys() <= shares.keys() and {done.accepted[0] for done in generations} > {0, 1}
    chi_squared = sum((counts[output] - count * share) ** 2 / (count * share) for output, share in shares.items())
    p_value = torch.special.gammaincc(torch.tensor((len(shares) - 1) / 2), torch.tensor(chi_squared / 2))
    assert len(shares) > 8 and p_value > 0.001


def test_a_seed_gives_the_same_samples_whatever_the_drafts_batches_and_layout(trained):
    settings = merged(SETTINGS, {"generate": {"temperature": 1.0, "presence_penalty": 1.5}})
    cases = [{"num_speculative_tokens": drafts, "seed": seed} for seed, drafts in product((1, 2), (0, 3))]
    found = decode(trained, settings, prompts=PROMPTS, cases=cases)
    found += decode(trained, settings, parallel("Ettttm|L"), prompts=PROMPTS, cases=[{"seed": 2, "batch_size": 1}])
    outputs = [[done.output for done in generations] for generations in found]
    assert outputs[0] == outputs[1] != outputs[2] == outputs[3] == outputs[4]
    assert outputs[0][4] != outputs[0][7]  # the same prompt twice


SAMPLED_DRAFTS = {"generate": {"temperature": 1.0, "draft_sample_method": "probabilistic"}}


@torch.no_grad()
def test_a_sampled_draft_is_accepted_as_often_as_the_distributions_overlap(trained):
    count, prompt, reference = 2000, PROMPTS[3], Reference(trained["model"]["path"])
    settings = {"generate": {"max_new_tokens": 2, "batch_size": count, "stop_token_ids": []}}
    (generations,) = decode(trained, SAMPLED_DRAFTS, settings, prompts=[prompt] * count)
    model, head = reference.logits(torch.tensor([prompt + done.output[:1] for done in generations]))
    p, q = model[:, -1].softmax(-1), head[:, -1].softmax(-1)
    accepted, overlap = sum(done.accepted[0] > 0 for done in generations) / count, torch.minimum(p, q).sum(-1).mean()
    four_deviations = 4 * (overlap * (1 - overlap) / count).sqrt()
    assert abs(accepted - overlap) < four_deviations < abs(accepted - p.gather(1, q.argmax(-1, keepdim=True)).mean())


def test_sampled_drafts_give_the_same_rows_whatever_the_batches_and_layout(trained):
    (alone,) = decode(trained, SETTINGS, SAMPLED_DRAFTS, prompts=PROMPTS, cases=[{"batch_size": 1}])
    (spread,) = decode(trained, SETTINGS, SAMPLED_DRAFTS, parallel("Ettttm|L", tp=2), prompts=PROMPTS)
    assert [(done.output, done.accepted) for done in spread] == [(done.output, done.accepted) for done in alone]
