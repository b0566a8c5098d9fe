"""What goes in comes out."""

import gzip
import json
import math
import os
import shutil

import pytest
import torch

from harness.commands import assert_identical, command, into, read_metrics, read_safetensors
from harness.compare import relative_error
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.releases import SIDE_FILES, release, write_release
from harness.scenarios import merged, our_logits, parallel
from harness.tiny import write_rows
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.weights.export.model import ExportPlan
from mcore_qwen35.weights.hf.folder import HuggingFaceWeights
from mcore_qwen35.weights.hf.origin import pretrained_origin, random_origin
from mcore_qwen35.weights.hf.tensor_files import DTYPES

FAMILIES = ["qwen3.5-moe", "qwen3.5-dense", "qwen3.6", "qwen3.8", "qwen3-next"]


def convert(source, output, *documents):
    document = {"model": {"path": str(source)}, "train": {"train_iters": 0}}
    return command("train", document, into(output, export=True), *documents)


@pytest.mark.parametrize("spread", [False, True], ids=["one-rank", "m|L-tp2-ep2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_is_bit_exact(tmp_path, family, spread):
    config, tensors = release(family)
    source = write_release(tmp_path / "source", config, tensors)
    sizes = parallel("Ett|tt|m|L", 2, tp=2, ep=1 if "dense" in family else 2) if spread else {}
    convert(source, tmp_path / "out", sizes).succeeded()
    exported = tmp_path / "out" / "hf"
    assert_identical(read_safetensors(exported), tensors)
    assert json.loads((exported / "config.json").read_text()) == config
    assert {name: (exported / name).read_text() for name in SIDE_FILES} == SIDE_FILES
    index = json.loads((exported / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())


def in_small_pieces():
    from mcore_qwen35.weights.hf import boxes, tensor_files

    boxes.Box.blocks.__defaults__ = (100,)
    tensor_files.SHARD_BYTES = 20_000


@pytest.mark.versions
def test_tensors_larger_than_a_block_or_a_shard_come_out_whole(tmp_path):
    config, tensors = release("qwen3.5-moe")
    document = {
        "model": {"path": str(write_release(tmp_path / "source", config, tensors))},
        "train": {"train_iters": 0},
    }
    command("train", document, parallel(tp=4, etp=2), into(tmp_path, export=True), prepare=in_small_pieces).succeeded()
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 5
    assert_identical(read_safetensors(tmp_path / "hf"), tensors)


@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3.5-dense", "qwen3-next"])
def test_transformers_loads_a_trained_export_and_gives_the_trainers_logits(base, tmp_path, family, init):
    config, tensors = release(family)
    source = write_release(tmp_path / "source", config, {name: tensor.float() for name, tensor in tensors.items()})
    run = merged(
        base(), {"model": {"path": str(source), "init": init}, "train": {"train_iters": 1}}, into(tmp_path / "out")
    )
    command("train", run, parallel("Etttt|m|L")).succeeded()
    command("export", run, arguments=["--to", tmp_path / "hf"]).succeeded()

    ids = torch.randint(96, (1, 24), generator=torch.Generator().manual_seed(0))
    probe = {
        "data": {"train": str(write_rows(tmp_path / "probe.jsonl", [{"input_ids": ids[0].tolist()}]))},
        "train": {"global_batch_size": 1},
    }
    logits, mtp_logits = on_one_rank(our_logits, merged(base(), probe, {"model": {"path": str(tmp_path / "out")}}))
    with torch.no_grad():
        expected, mtp_expected = Reference(tmp_path / "hf").logits(ids)
    assert relative_error(logits, expected) < 1e-4
    assert relative_error(mtp_logits[:, :-1], mtp_expected) < 1e-4
    exported = read_safetensors(tmp_path / "hf")
    assert not any(torch.equal(exported[name], tensors[name].float()) for name in tensors if name.startswith("mtp.fc"))
    if init == "random":
        written = (tmp_path / "hf" / "config.json").read_text()
        assert "mrope" not in written and "vision" not in written and not any("visual" in name for name in exported)


def test_what_the_run_did_not_hold_is_carried_over(base, tmp_path):
    config, tensors = release("qwen3.5-moe")
    source = write_release(tmp_path / "source", config, tensors)
    run = merged(
        base(), {"model": {"path": str(source), "dtype": "bfloat16"}, "mtp": {"num_steps": 0}}, into(tmp_path / "out")
    )
    command("train", run).succeeded()
    assert read_metrics(tmp_path / "out")[0]["mtp_loss"] is None
    moved = source.rename(tmp_path / "moved")
    command("export", run).assert_refused("is gone", "--source")
    # A model whose trunk differs has the same tensors to give; one whose head differs hasn't.
    for name, status in (("mtp.norm.weight", 2), ("lm_head.weight", 0)):
        write_release(moved, config, tensors | {name: tensors[name] + 1})
        assert command("export", run, arguments=["--source", moved]).status == status
    exported = read_safetensors(tmp_path / "out" / "hf")
    carried = [name for name in tensors if name.startswith(("mtp.", "model.visual."))]
    assert exported.keys() == tensors.keys() and not torch.equal(exported["lm_head.weight"], tensors["lm_head.weight"])
    assert_identical({name: exported[name] for name in carried}, {name: tensors[name] for name in carried})


def test_source_without_a_head_needs_the_option_and_then_exports_one(tmp_path):
    config, tensors = release("qwen3.8")
    trunk = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    source = write_release(tmp_path / "source", config | {"mtp_num_hidden_layers": 0}, trunk)
    convert(source, tmp_path / "out").assert_refused("no MTP head", "model.init_mtp: random")
    convert(source, tmp_path / "out", {"model": {"init_mtp": "random"}}).succeeded()
    exported = read_safetensors(tmp_path / "out" / "hf")
    assert_identical({name: exported[name] for name in trunk}, trunk)
    assert exported["mtp.fc.weight"].float().std() == pytest.approx(0.02, rel=0.1)
    assert json.loads((tmp_path / "out" / "hf" / "config.json").read_text())["mtp_num_hidden_layers"] == 1
    Reference(tmp_path / "out" / "hf")


def test_tied_source_that_also_stores_its_head_keeps_it(tmp_path):
    config, tensors = release("qwen3.5-dense")
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
    convert(write_release(tmp_path / "source", config, tensors), tmp_path / "out").succeeded()
    assert_identical(read_safetensors(tmp_path / "out" / "hf"), tensors)
    tensors["lm_head.weight"][-1, -1] += 1
    convert(write_release(tmp_path / "other", config, tensors), tmp_path / "refused").assert_refused(
        "ties the embeddings"
    )


def test_export_replaces_only_an_earlier_export(tmp_path):
    config, tensors = release("qwen3.8")
    source = write_release(tmp_path / "source", config, tensors)
    run = merged({"model": {"path": str(source)}}, into(tmp_path / "out"))
    command("export", run).assert_refused("no checkpoint")
    convert(source, tmp_path / "out").succeeded()
    command("export", run).succeeded()
    (tmp_path / "link").symlink_to(source)
    for destination in (source, tmp_path / "link", tmp_path, tmp_path / "out" / "checkpoints"):
        command("export", run, arguments=["--to", destination]).assert_refused("would overwrite its source")
    (tmp_path / "out" / "hf" / "README.md").write_text("mine")
    command("export", run).assert_refused("README.md")
    assert_identical(read_safetensors(source), tensors)

    again = shutil.copytree(source, tmp_path / "again" / "hf")
    convert(again, tmp_path / "again").assert_refused("would overwrite its source")


def write_headers_only(folder, listing):
    """A file of the release's true size, of which only the header takes room on the disk."""
    header, end = {}, 0
    for name, (dtype, shape) in listing.items():
        start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3.5-397B-A17B", "Qwen3-Next-80B-A3B"])
def test_names_shapes_and_dtypes_that_we_would_export_equal_the_release(shared_data, tmp_path, name):
    (path,) = (shared_data / "tensors").glob(f"{name}.tsv*")
    lines = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode().splitlines()
    listing = {name: (dtype, tuple(map(int, shape.split(",")))) for name, dtype, shape in map(str.split, lines[1:])}
    expected = {name: (DTYPES[dtype], shape) for name, (dtype, shape) in listing.items()}
    config = json.loads((shared_data / "configs" / f"{name}.json").read_text())
    model = read_architecture(config, name)
    write_headers_only(tmp_path, listing)
    origin = pretrained_origin(HuggingFaceWeights(tmp_path, config, model, mtp=True), model)
    for has_mtp in (True, False):
        assert ExportPlan(config, origin, has_mtp, trunk_is_the_origins=False).written == expected
    (tmp_path / "model.safetensors").unlink()

    from_random = ExportPlan(config, random_origin(config, model, "bfloat16"), True, False).written
    assert from_random == {
        name.replace(".language_model", ""): tensor for name, tensor in expected.items() if "visual" not in name
    }
