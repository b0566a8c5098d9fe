"""Models as other tools leave them: with added tokens, or with the vision tower under another name."""

import pytest
import torch
import torch.nn.functional as F

from harness import host
from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics, read_safetensors
from harness.compare import assert_close, assert_same_training, relative_error
from harness.decoding import decode
from harness.ranks import on_ranks
from harness.reference import Reference
from harness.releases import release, write_release
from harness.scenarios import merged, parallel, train
from harness.tiny import ATTENTION, GDN, random_tensors, text_config, write_checkpoint, write_rows

SHORT = {"train": {"micro_batch_size": 4}}


@pytest.mark.parametrize(
    ("model", "sizes", "options"),
    [
        pytest.param({"vocab_size": 275}, {"tp": 2, "world": 4}, {}, marks=pytest.mark.versions),
        # The last rank's share is all padding.
        ({"vocab_size": 129, "tied": True}, {"tp": 4}, {"mtp": {"loss": "kl"}}),
    ],
    ids=["275 rows", "tied, KL"],
)
def test_a_vocabulary_that_tp_does_not_divide_trains_as_one_rank(base, one_rank, model, sizes, options):
    documents = base(**model), SHORT, options
    assert_same_training(train(*documents, parallel(**sizes), steps=2), one_rank(*documents, steps=2))


def test_its_padding_is_in_no_loss_checkpoint_export_or_decoded_token(base, rows, tmp_path):
    document = merged(base(vocab_size=275), {"train": {"train_iters": 2}}, parallel(tp=2))
    command("train", document, parallel(), {"train": {"train_iters": 1}}, into(tmp_path, export=True)).succeeded()
    lm_loss, mtp_loss = Reference(tmp_path / "hf").losses(rows[8:16])
    command("train", document, into(tmp_path, export=True)).succeeded()
    second = read_metrics(tmp_path)[1]
    assert [second["lm_loss"], second["mtp_loss"]] == pytest.approx([lm_loss.item(), mtp_loss.item()], rel=1e-5)
    tables = [read_safetensors(tmp_path / "hf")["lm_head.weight"], read_checkpoint(tmp_path)["output_layer.weight"]]
    assert [len(table) for table in tables] == [275, 275]
    ((done,),) = decode(document, into(tmp_path), {"generate": {"max_new_tokens": 6}}, prompts=[[3, 274, 9]])
    assert done.output == Reference(tmp_path / "hf").greedy([3, 274, 9], 6, None)


def logits_and_weights(folder, ids):
    host.start_megatron(tp=2)
    bridge, (chunk,) = host.loaded(folder, None)
    with torch.no_grad():
        own, whole = (chunk(ids, None, None, runtime_gather_output=gathers) for gathers in (False, True))
    return own, whole, dict(bridge.export_weights([chunk]))


def test_the_library_gives_the_padding_no_probability_and_exports_none_of_it(model_folder):
    folder, ids = model_folder(vocab_size=275), torch.tensor([[3, 274, 9, 0]])
    expected = Reference(folder).logits(ids)[0].detach()
    (first, whole, weights), (second, *_) = on_ranks(2, logits_and_weights, folder, ids)
    assert relative_error(whole, expected) < 1e-5
    assert relative_error(torch.cat([first, second], -1).softmax(-1), F.pad(expected.softmax(-1), (0, 13))) < 1e-5
    assert_close(weights, read_safetensors(folder), 0)


@pytest.mark.parametrize("images", [None, True])
def test_a_tower_inside_the_language_model_loads_and_is_exported_where_transformers_looks(base, tmp_path, images):
    config, tensors = release("qwen3.5-dense")
    moved = {name.replace("model.visual.", "model.language_model.visual."): value for name, value in tensors.items()}
    source = write_release(tmp_path / "source", config | {"image_token_id": 95}, moved)
    own = {"model": {"path": str(source)}, "train": {"train_iters": 0}}
    data = {"data": {"train": None, "valid": None, "images": images}}
    command("train", base(), own, data, into(tmp_path / "out", export=True)).succeeded()
    assert_identical(read_safetensors(tmp_path / "out" / "hf"), tensors)


@pytest.mark.gpu
@pytest.mark.versions
def test_the_gpus_kernels_take_padding_yarn_and_weights(base, tmp_path):
    rope = text_config()["rope_parameters"] | {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8}
    config = text_config(layers=(GDN, ATTENTION), vocab_size=275, rope_parameters=rope)
    folder, row = (
        write_checkpoint(tmp_path / "model", config, random_tensors(config)),
        {"input_ids": [3, 274, 9, 0] * 4},
    )
    data = {"train": str(write_rows(tmp_path / "rows.jsonl", [row | {"loss_scale": 0.5}])), "valid": None}
    own = {"model": {"path": str(folder), "backend": "auto"}, "data": data, "train": {"global_batch_size": 1}}
    outcome = train(base(), own, {"megatron": {"moe_aux_loss_coeff": 0}}, parallel(tp=2), steps=1)
    lm_loss, mtp_loss, gradients = Reference(folder).gradients([row], 0.3)
    first, norm = outcome.metrics[0], torch.cat([each.flatten() for each in gradients.values()]).norm().item()
    assert [2 * first[name] for name in ("lm_loss", "mtp_loss", "grad_norm")] == pytest.approx(
        [lm_loss, mtp_loss, norm], rel=1e-4
    )
