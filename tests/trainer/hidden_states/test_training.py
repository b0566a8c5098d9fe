"""`data.hidden_states`: a run from the store is the online run."""

import shutil

import pytest
import torch

from harness import tiny
from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics, read_safetensors
from harness.ranks import on_one_rank
from harness.scenarios import make_run, merged, parallel
from harness.stores import DFLASH, HEAD, assert_same_run, capture, stored, trained

PACKED = {"data": {"packing": True, "shuffle": True}}
DRAFTERS = {
    "kl": merged(HEAD, PACKED, {"mtp": {"loss": "kl", "num_steps": 2}}),
    "dflash": merged(DFLASH, PACKED),
    "dflash2": merged(DFLASH, PACKED, {"dflash": {"version": 2}}),
    "cross_entropy": merged(HEAD, {"mtp": {"loss": "cross_entropy"}}),
    "tv": merged(HEAD, {"mtp": {"loss": "tv", "num_steps": 3, "loss_stage": "mtp"}}),
}
SIZES = {"one rank": parallel(), "m|L EP2": parallel("m|L", ep=2)}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("sizes", SIZES)
def test_three_steps_equal_online_steps(small, store, run_once, drafter, sizes):
    online = run_once(small, DRAFTERS[drafter])
    assert_same_run(run_once(small, DRAFTERS[drafter], stored(store), SIZES[sizes]), online)


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("sizes", SIZES)
def test_on_a_gpu_three_steps_equal_online_steps(small, store, run_once, drafter, sizes):
    test_three_steps_equal_online_steps(small, store, run_once, drafter, sizes)


@pytest.mark.te
def test_transformer_engine_captures_and_trains_as_it_does_online(small, tmp_path):
    document = merged(small, DRAFTERS["kl"], {"model": {"backend": "transformer_engine"}})
    capture(tmp_path / "store", document).succeeded()
    online = trained(tmp_path / "online", document)
    assert_same_run(trained(tmp_path / "run", document, stored(tmp_path / "store")), online)


@pytest.mark.parametrize(("drafter", "sizes"), [("kl", {"tp": 2}), ("cross_entropy", {"tp": 2, "cp": 2})], ids=str)
def test_ranks_that_split_the_sequence_read_their_own_shares(small, store, run_once, drafter, sizes):
    online = run_once(small, DRAFTERS[drafter])
    assert_same_run(run_once(small, DRAFTERS[drafter], stored(store), parallel(**sizes)), online)


def test_a_tied_model_trains_on_text_that_is_cut_and_blended(base, tmp_path):
    from harness.chat import CHATML, write_tokenizer

    texts = [f"Line {number} of a text." * (1 + number % 9) for number in range(24)]
    model = tiny.write_model(tmp_path / "model", vocab_size=300, moe=False, tied=True)
    write_tokenizer(model, texts, 300, CHATML)
    files = [
        tiny.write_rows(tmp_path / f"{part}.jsonl", [{"text": text} for text in texts[part::2]]) for part in (0, 1)
    ]
    data = {"train": list(map(str, files)), "valid": None, "split": "3,1"}
    document = merged(base(), HEAD, PACKED, {"model": {"path": str(model)}, "data": data})
    capture(tmp_path / "store", document).succeeded()
    from_store = merged(document, stored(tmp_path / "store"))
    assert_same_run(trained(tmp_path / "run", from_store, parallel("m|L")), trained(tmp_path / "online", document))
    other_cuts = command("train", from_store, {"data": {"seq_length": 16}}, into(tmp_path / "other"))
    other_cuts.assert_refused("has no states for", "0.jsonl, line", "another data.seq_length (24)")


@pytest.mark.versions
def test_a_resumed_run_ends_with_the_same_bits(small, store, run_once, tmp_path):
    document = merged(small, DRAFTERS["kl"], stored(store), parallel())
    command("train", document, {"train": {"train_iters": 1}}, into(tmp_path / "run")).succeeded()
    online = command("train", small, DRAFTERS["kl"], into(tmp_path / "run"))
    online.assert_refused("Can't resume", "data.hidden_states was")
    moved = shutil.copytree(store, tmp_path / "moved")
    command("train", document, stored(moved), into(tmp_path / "run")).succeeded()
    tensors = read_checkpoint(tmp_path / "run")
    assert_identical(tensors, read_checkpoint(run_once(document)))
    assert not [key for key in tensors if "decoder" in key]


def _forbid_decoder_layers():
    from mcore_qwen35.weights.hf.folder import HuggingFaceWeights

    read_into = HuggingFaceWeights.read_into

    def checked(self, key, box, out):
        assert not key.startswith("decoder."), key
        read_into(self, key, box, out)

    HuggingFaceWeights.read_into = checked


def test_no_decoder_layer_is_read_and_the_export_links_the_shards_that_hold_them(small, store, tmp_path):
    config = tiny.text_config()
    tensors = tiny.random_tensors(config)
    trunk = [name for name in tensors if not name.startswith("mtp.")]
    head = [name for name in tensors if name.startswith("mtp.")]
    # Dealt out over two files, the head's tensors all fall in the second.
    order = [name for pair in zip(trunk, head, strict=False) for name in pair] + trunk[len(head) :]
    model = tiny.write_checkpoint(tmp_path / "model", config, {name: tensors[name] for name in order}, shards=2)
    document = merged(small, HEAD, stored(store), {"model": {"path": str(model)}})
    export = trained(tmp_path / "run", document, prepare=_forbid_decoder_layers) / "hf"
    assert (export / "model-00001-of-00002.safetensors").samefile(model / "model-00001-of-00002.safetensors")
    assert on_one_rank(_missing_in_transformers, export) == set()

    # The export has the same trunk, so the store serves it too.
    command("train", document, {"model": {"path": str(export)}}, into(tmp_path / "again")).succeeded()
    moved = model.rename(tmp_path / "moved")
    command("export", document, into(tmp_path / "run")).assert_refused("decoder layers", "is gone", "--source")
    command("export", document, into(tmp_path / "run"), arguments=["--source", moved]).succeeded()


def _missing_in_transformers(folder):
    from transformers import AutoModelForCausalLM

    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    return set(report["missing_keys"])


@pytest.mark.parametrize("drafter", ["kl", "dflash"])
def test_its_checkpoint_decodes_with_the_sources_decoder_layers(small, store, run_once, drafter, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7]}])
    outputs = []
    for extra in ({}, merged(stored(store), parallel())):
        folder = run_once(small, DRAFTERS[drafter], extra)
        generate = {"prompts": str(prompts), "max_new_tokens": 6, "output_dir": str(tmp_path / str(len(outputs)))}
        layout = parallel("mL") if extra else {}
        command("generate", small, DRAFTERS[drafter], extra, layout, into(folder), {"generate": generate}).succeeded()
        outputs.append((tmp_path / str(len(outputs)) / "generations.jsonl").read_text())
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("sizes", "layout", "dp"),
    [
        ({"layout": "Ett|tt|mL", "world": 2}, "mL", 2),
        ({"layout": "Ett|tt|m|L", "pp": 2}, "m|L", 1),
        ({"layout": "auto", "pp": 2}, "m|L", 1),
        ({"layout": [["mtp"], ["loss"]]}, "m|L", 1),
    ],
    ids=str,
)
def test_only_the_end_of_a_layout_is_left(small, sizes, layout, dp):
    run = make_run(small, HEAD, stored("anywhere"), parallel(**sizes))
    assert (str(run.placement.layout), run.sizes.dp, run.open_keys) == (layout, dp, ())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"train": {"trainable": "all"}}, "Set it to mtp or dflash"),
        ({"train": {"save_frozen": False}}, "train.save_frozen"),
        ({"model": {"init": "random"}}, "model.init is random"),
        (
            {"model": {"rope_scaling": {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 8}}},
            "yarn",
        ),
        ({"data": {"images": True}}, "text only"),
        ({"data": {"hidden_states": "absent"}}, "absent is no folder"),
        ({"data": {"hidden_state_layers": [4]}}, "names its own layers"),
        ({"megatron": {"overlap_moe_expert_parallel_comm": True}}, "not supported with data.hidden_states"),
        (parallel("tm|L"), "must be mL or m|L"),
        (merged(DFLASH, {"dflash": {"target_layer_ids": [1]}}), "also reads layer_1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_store_cannot_serve_is_refused(small, store, change, words, tmp_path):
    command("train", small, HEAD, stored(store), change, into(tmp_path), ranks=1).assert_refused(words)


def test_states_of_another_dtype_are_named(small, store, tmp_path):
    change = {"model": {"dtype": "bfloat16"}, "train": {"train_iters": 1}, "data": {"valid": None}}
    result = command("train", small, HEAD, stored(store), change, into(tmp_path)).succeeded()
    assert "captured in float32, and model.dtype is bfloat16" in result.out + result.err


def test_states_of_another_model_are_refused(small, store, tmp_path):
    config = tiny.text_config()
    tensors = tiny.random_tensors(config)
    tensors["model.layers.1.mlp.gate.weight"] *= 1.001
    other = {"model": {"path": str(tiny.write_checkpoint(tmp_path / "other", config, tensors))}}
    command("train", small, HEAD, stored(store), other, into(tmp_path / "run")).assert_refused("other weights")
    capture(store, small, DFLASH, other).assert_refused("other weights", "Choose another folder")


def test_a_bin_and_idx_trains_adapters_on_the_head_in_bf16(small, tmp_path):
    from harness.chat import CHATML, write_tokenizer

    texts = [f"Line {number} of a text." * (1 + number % 5) for number in range(12)]
    model = tiny.write_model(tmp_path / "model", vocab_size=300, moe=False)
    write_tokenizer(model, texts, 300, CHATML)
    rows = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    document = merged(small, PACKED, {"model": {"path": str(model), "dtype": "bfloat16"}, "data": {"valid": None}})
    prefix = tmp_path / "indexed"
    command("prepare", document, {"data": {"train": str(rows)}}, arguments=["--output-prefix", prefix]).succeeded()
    adapters = {"trainable": {"language_model": "frozen", "mtp": "lora"}, "train_iters": 4}
    document = merged(document, {"data": {"train": str(prefix)}, "train": adapters})
    capture(tmp_path / "store", document).succeeded()
    export = read_safetensors(trained(tmp_path / "run", document, stored(tmp_path / "store")) / "hf")
    assert read_metrics(tmp_path / "run")[-1]["consumed_samples"] > len(texts)  # into a second epoch
    changed = [name for name, tensor in read_safetensors(model).items() if not torch.equal(tensor, export[name])]
    assert changed and all(name.startswith("mtp.") for name in changed)
