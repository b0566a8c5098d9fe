"""`dflash.version: 2`, against the dflash package's `DFlash2DraftModel`."""

import json
import math
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from harness.commands import command, into, read_safetensors
from harness.compare import assemble, assert_close, assert_same_training
from harness.drafters import AS_PUBLISHED, DFLASH, load_their_dflash2, their_class, write_their_drafter
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel, start_trainer, train
from harness.tiny import write_rows
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import MTP_HIDDEN

NEW = merged(DFLASH, {"dflash": {"version": 2, "block_size": 4, "num_hidden_layers": 2, "num_anchors": 5}})
BLOCK_SIZE = 4
_random = random.Random(0)
ROWS = [
    {"input_ids": _random.choices(range(96), k=length), "loss_scale": _random.choices([0, 0.5, 1, 1, 2], k=length)}
    for length in (13, 9, 2, 20)
]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """As z-lab's own, its window looks both ways."""
    return write_their_drafter(tmp_path_factory.mktemp("theirs"), version=2, is_causal=False, **AS_PUBLISHED)


def from_theirs(base, theirs, tmp_path, rows):
    path = str(write_rows(tmp_path / "rows.jsonl", rows))
    own = {"dflash": {"path": str(theirs)}, "data": {"train": path, "valid": path}}
    return merged(base(), DFLASH, own, {"train": {"global_batch_size": len(rows)}})


class Slot(NamedTuple):
    number: int
    label: int
    weight: float
    logits: Tensor
    teacher_logits: Tensor
    candidates: Tensor
    q: Tensor  # of the candidates, after the data's token


def served_blocks(drafter, target, rows, temperature=1.0):
    """Yields each block's slots. Their model drafts a block by itself, from the context before its anchor."""
    for row in rows:
        ids = torch.tensor([row["input_ids"]])
        weights = row.get("loss_scale", [1] * ids.shape[1])
        with torch.no_grad():
            output = target(ids, output_hidden_states=True, use_cache=False)
        context = torch.cat([output.hidden_states[layer + 1] for layer in drafter.target_layer_ids], dim=-1)
        for anchor in (at for at in range(1, len(weights) - 1) if weights[at + 1]):
            block = F.pad(ids[:, anchor : anchor + 1], (0, BLOCK_SIZE - 1), value=drafter.mask_token_id)
            hidden = drafter(
                target_hidden=context[:, :anchor],
                noise_embedding=target.get_input_embeddings()(block).detach(),
                position_ids=torch.arange(anchor + BLOCK_SIZE)[None],
            )
            slots = []
            for at in range(anchor + 1, min(anchor + BLOCK_SIZE, len(weights))):
                state = hidden[:, [at - anchor]]
                _, candidates, q = drafter.propose(state, ids[:, at - 1], target.lm_head, temperature)
                logits = drafter.compute_logits(state, target.lm_head)[0, 0]
                teacher = output.logits[0, at - 1]
                slots.append(Slot(at - anchor, ids[0, at], weights[at], logits, teacher, candidates[0, 0], q[0, 0]))
            yield slots


def our_slots(document):
    """Each slot's logits, and the selector's distribution over the vocabulary, for the first micro-batch."""
    trainer, data = start_trainer(document)
    (stage,), (inputs,) = trainer.stages, trainer.pipeline.inputs(data.train, 0, repeat=True)
    found = []
    with torch.no_grad():
        output = stage.hidden_states(inputs)[MTP_HIDDEN][:, 0]
        selector = stage.drafter.selector(stage)
        for step in inputs.drafts:
            hidden = output[step.targets.rows]
            logits = hidden @ stage.output_weight.T
            top_logits, candidates = selector.candidates(hidden, stage.output_weight)
            scores = top_logits + selector.transition_scores(hidden, step.predecessors, candidates)
            found.append((logits, torch.zeros_like(logits).scatter(1, candidates, scores.softmax(-1))))
    return found


@torch.no_grad()
def test_logits_and_the_selectors_distribution_are_theirs(base, model_folder, theirs, tmp_path):
    rows = [{"input_ids": ROWS[-1]["input_ids"]}]
    ours = on_one_rank(our_slots, from_theirs(base, theirs, tmp_path, rows))
    blocks = list(served_blocks(load_their_dflash2(theirs), Reference(model_folder()).model, rows))
    assert len(ours) == BLOCK_SIZE - 1
    for number, (logits, q) in enumerate(ours, start=1):
        slots = [slot for block in blocks for slot in block if slot.number == number]
        their_logits = torch.stack([slot.logits for slot in slots])
        their_q = torch.stack([torch.zeros(96).scatter(0, slot.candidates, slot.q) for slot in slots])
        assert (logits - their_logits).abs().max() < 1e-4 and (q - their_q).abs().max() < 1e-4


def served_loss(blocks, loss, gamma, alpha):
    total = decays = 0
    for block in blocks:
        accepted = 1
        for slot in (slot for slot in block if slot.weight):
            log_q, p = slot.logits.log_softmax(-1), slot.teacher_logits.softmax(-1)
            accepted = accepted * torch.minimum(log_q.exp(), p).sum()
            if loss == "cross_entropy":
                of_logits = -log_q[slot.label]
                of_selector = -slot.q[slot.candidates == slot.label].log().sum()
            else:
                of_logits = F.kl_div(log_q, p, reduction="sum") if loss == "kl" else 1 - accepted
                of_selector = F.kl_div(slot.q.log(), slot.teacher_logits[slot.candidates].softmax(-1), reduction="sum")
            decay = math.exp((1 - slot.number) / gamma)
            total += decay * slot.weight * (of_logits + alpha * of_selector)
            decays += decay
    return total / decays


@pytest.mark.parametrize(
    ("loss", "packing", "sizes"),
    [("cross_entropy", True, {}), ("kl", False, {"layout": "Ettttm|L"}), ("tv", True, {"tp": 2})],
    ids=["cross_entropy", "kl", "tv"],
)
def test_loss_and_gradients_are_those_of_their_drafter_run_a_block_at_a_time(
    base, model_folder, theirs, tmp_path, loss, packing, sizes
):
    own = {"dflash": {"loss": loss, "loss_decay_gamma": 3, "selector_loss_alpha": 0.7}}
    own["data"] = {"packing": packing, "valid": None}
    own["train"] = {"micro_batch_size": 2, "global_batch_size": 2 if packing else 4}
    outcome = train(from_theirs(base, theirs, tmp_path, ROWS), own, parallel(**sizes), steps=1)
    assert outcome.metrics[0]["tokens"] == sum(len(row["input_ids"]) for row in ROWS)

    drafter = load_their_dflash2(theirs)
    expected = served_loss(served_blocks(drafter, Reference(model_folder()).model, ROWS), loss, gamma=3, alpha=0.7)
    expected.backward()
    assert outcome.metrics[0]["dflash_loss"] == pytest.approx(expected.item(), rel=1e-5)
    gradients = {
        f"dflash.{name}".replace("codebook.weight", "codebook"): parameter.grad
        for name, parameter in drafter.named_parameters()
    }
    assert_close(assemble(outcome.gradients), gradients)


def validation(document):
    trainer, data = start_trainer(document)
    return trainer.validate(data.valid)


@torch.no_grad()
def test_the_logged_acceptance_is_that_of_their_selectors_drafts(base, model_folder, theirs, tmp_path):
    rows = [{"input_ids": ROWS[-1]["input_ids"]}]
    sampling = {"generate": {"temperature": 0.8, "top_k": 40}}
    logged = on_one_rank(validation, merged(from_theirs(base, theirs, tmp_path, rows), sampling))
    chances = {1: [], 2: [], 3: []}
    for block in served_blocks(load_their_dflash2(theirs), Reference(model_folder()).model, rows, temperature=0.8):
        of_sampled = of_greedy = 1
        for slot in block:
            is_cut = slot.teacher_logits < slot.teacher_logits.topk(40).values[-1]
            p = (slot.teacher_logits / 0.8).masked_fill(is_cut, -math.inf).softmax(-1)[slot.candidates]
            of_sampled = of_sampled * torch.minimum(p, slot.q).sum()
            of_greedy = of_greedy * p[slot.q.argmax()]
            chances[slot.number].append([of_sampled, of_greedy])
    for number, of_slot in chances.items():
        ours = [logged[f"valid_dflash_slot{number}_{name}"] for name in ("acceptance", "greedy_draft_acceptance")]
        assert ours == pytest.approx(torch.tensor(of_slot).mean(0).tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "sizes", "options"),
    [
        ({"moe": False}, {"layout": "Ettttm|L", "tp": 2, "sp": False}, {}),
        ({}, {"layout": "Ett|ttmL", "tp": 2, "cp": 2}, {}),
        ({"tied": True}, {"layout": "Et|tt|tm|L", "pp": 2}, {"megatron": {"recompute_granularity": "full"}}),
        ({}, {"layout": "Etttt|m|L", "world": 6}, {"ddp": {"overlap_param_gather": True}}),
    ],
    ids=["TP2 without SP", "TP2 CP2", "interleaved", "DP2"],
)
def test_layout_trains_the_drafter_like_one_rank(base, one_rank, theirs, model, sizes, options):
    own = {"dflash": {"path": str(theirs), "num_anchors": 5}, "megatron": {"moe_aux_loss_coeff": 0}}
    common = merged(base(**model), DFLASH, own, {"train": {"global_batch_size": 4}})
    assert_same_training(train(common, options, parallel(**sizes), steps=2), one_rank(common, steps=2))


@pytest.mark.te
def test_transformer_engine_trains_a_new_drafter_as_torch_does(base, one_rank):
    own = {"megatron": {"moe_aux_loss_coeff": 0}, "data": {"valid": None}, "train": {"global_batch_size": 2}}
    common = merged(base(), NEW, own)
    found = train(common, {"model": {"backend": "transformer_engine"}}, parallel("Ettttm|L"), steps=2)
    assert_same_training(found, one_rank(common, steps=2))


def test_a_new_drafter_begins_as_dflash_and_then_trains_every_tensor_in_bf16(base):
    own = {"model": {"dtype": "bf16"}, "data": {"valid": None}, "train": {"global_batch_size": 2}}
    common = merged(base(), NEW, own, {"optimizer": {"weight_decay": 0, "adam_eps": 1e-8}})
    first = train(common, {"dflash": {"version": 1}}, steps=1)
    untrained = train(common, {"dflash": {"selector_loss_alpha": 0}, "optimizer": {"lr": 1e-30}}, steps=1)
    assert untrained.metrics[0]["dflash_loss"] == pytest.approx(first.metrics[0]["dflash_loss"], rel=1e-6)
    before, after = assemble(untrained.weights), assemble(train(common, steps=2).weights)
    assert not before["dflash.candidate_selector.successor_codebook"].any()
    assert not [key for key in after if key.startswith("dflash.") and (before[key] - after[key]).abs().max() < 1e-3]


def test_a_run_resumes_in_another_layout_and_its_export_starts_another(base, tmp_path):
    common = merged(base(), NEW, {"data": {"valid": None}, "train": {"global_batch_size": 2}})
    command("train", common, into(tmp_path / "whole", export=True)).succeeded()
    parts = merged(common, into(tmp_path / "parts", export=True))
    command("train", parts, {"train": {"train_iters": 1}}).succeeded()
    command("train", parts, {"dflash": {"version": 1}}).assert_refused("dflash.version changed")
    command("train", parts, {"dflash": {"selector_loss_alpha": 2}}).assert_refused("dflash.selector_loss_alpha was")
    command("train", parts, parallel("Ettttm|L")).succeeded()
    exported = read_safetensors(tmp_path / "whole" / "dflash")
    assert_close(read_safetensors(tmp_path / "parts" / "dflash"), exported, 1e-5)

    again = {"dflash": {"path": str(tmp_path / "whole" / "dflash")}, "train": {"train_iters": 0}}
    command("train", base(), DFLASH, again, into(tmp_path / "again", export=True)).succeeded()
    assert_close(read_safetensors(tmp_path / "again" / "dflash"), exported, 0)


def test_the_sizes_of_z_labs_drafter_for_the_27b_count_as_many_parameters_as_their_model_has(shared_data):
    from transformers import Qwen3Config

    model = {"path": str(shared_data / "configs" / "Qwen3.5-27B.json")}
    sizes = {"version": 2, "intermediate_size": 17408, "num_attention_heads": 32}
    drafter = make_run(DFLASH, {"model": model, "dflash": sizes}).standalone
    with torch.device("meta"):
        theirs = their_class(2)(Qwen3Config.from_dict(drafter.config))
    assert drafter.size == theirs.num_parameters() == 1_924_404_480
    assert theirs.block_size == 8 and theirs.candidate_selector.top_k == 16


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"version": 3}, "dflash.version"),
        ({"selector_top_k": 4}, "dflash.selector_top_k is for DFlash2.*Set dflash.version: 2"),
        ({"selector_loss_alpha": 0}, "dflash.selector_loss_alpha is for DFlash2"),
        ({"version": 2, "path": "."}, "dflash.version comes from the config of dflash.path"),
        ({"version": 2, "conv_group_size": 5}, r"dflash.conv_group_size is 5; it must divide hidden_size \(32\)"),
        ({"version": 2, "conv_kernel_size": 9}, r"dflash.conv_kernel_size is 9; it must be at most block_size \(8\)"),
        ({"version": 2, "selector_top_k": 97}, r"dflash.selector_top_k is 97; it must be at most vocab_size \(96\)"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(base, keys, words):
    with pytest.raises(UserError, match=words):
        make_run(base(), DFLASH, {"dflash": keys})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["DFlashDraftModel"]}, "conv_group_size is 8. That key is not known"),
        ({"output_multiplier": 0.5}, "output_multiplier is 0.5"),
        ({"draft_ffn_type": "moe"}, "draft_ffn_type is 'moe'"),
    ],
    ids=str,
)
def test_a_config_that_would_be_computed_otherwise_is_refused(base, theirs, tmp_path, changes, words):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((theirs / "config.json").read_text()) | changes))
    with pytest.raises(UserError, match=words):
        make_run(base(), DFLASH, {"dflash": {"path": str(tmp_path)}})
