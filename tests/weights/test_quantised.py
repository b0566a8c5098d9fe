"""Dequantisation against the libraries that define each format, and what an export then says of itself."""

import json

import pytest
import torch
from safetensors.torch import save_file

from harness.commands import assert_identical, command, into, read_safetensors
from harness.ranks import on_one_rank
from harness.releases import FP8, modelopt_nvfp4, quantised_release
from harness.scenarios import merged, parallel
from mcore_qwen35.weights.export.config import exclude_head
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.quantised import open_weights, read_for
from mcore_qwen35.weights.hf.tensor_files import list_tensors


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_reads_as(folder, stored, expected, quantization=None):
    """The whole matrix, and a box that begins inside a block and inside a byte."""
    save_file({f"m.{name}": tensor for name, tensor in stored.items()}, folder / "model.safetensors")
    weight, whole = open_weights(list_tensors(folder), quantization or {})["m.weight"], Box.whole(expected.shape)
    for box in (whole, Box((101, 117), (90, 133))):
        assert torch.equal(weight.read(box).to(expected.dtype), expected[box.inside(whole)])


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_fp8_blocks_equal_transformers(tmp_path, scale_dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight, scales = (torch.randn(256, 384) * 100).to(FP8), (torch.rand(2, 3) / 100).to(scale_dtype)
    expected = Fp8Dequantize(None).convert({"weight": [weight], "weight_scale_inv": [scales]})["weight"]
    assert_reads_as(tmp_path, {"weight": weight, "weight_scale_inv": scales}, expected)


@pytest.mark.parametrize(("strategy", "grid"), [("block", (2, 3)), ("channel", (200, 1)), ("tensor", (1,))])
def test_fp8_equals_compressed_tensors_also_with_ragged_blocks(tmp_path, strategy, grid):
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    weight, scales = (torch.randn(200, 300) * 100).to(FP8), torch.rand(grid) / 100
    arguments = QuantizationArgs(
        num_bits=8, type="float", strategy=strategy, block_structure=[128, 128] if strategy == "block" else None
    )
    expected = dequantize(weight, scales, args=arguments, dtype=torch.float32)
    assert_reads_as(
        tmp_path, {"weight": weight, "weight_scale": scales}, expected, {"quant_method": "compressed-tensors"}
    )


def test_nvfp4_equals_modelopt(tmp_path):
    assert_reads_as(tmp_path, *modelopt_nvfp4(torch.randn(200, 256)), {"quant_method": "modelopt"})


def _on_the_gpu_and_on_the_host(folder):
    weights = open_weights(list_tensors(folder), {}).values()
    box = Box((101, 117), (90, 133))
    on_gpu = [read_for(torch.device("cuda"), weight, box) for weight in weights]
    return [
        (ours.is_cuda, torch.equal(ours.cpu(), weight.read(box))) for ours, weight in zip(on_gpu, weights, strict=True)
    ]


@pytest.mark.gpu
def test_a_gpu_dequantises_its_own_weights_to_the_same_values(tmp_path):
    stored = {
        "fp8.weight": (torch.randn(256, 384) * 100).to(FP8),
        "fp8.weight_scale_inv": torch.rand(2, 3),
        "fp4.weight": torch.randint(256, (200, 128), dtype=torch.uint8),
        "fp4.weight_scale": (torch.rand(200, 16) * 99).to(FP8),
        "fp4.weight_global_scale": torch.tensor([770.0]),
    }
    save_file(stored, tmp_path / "model.safetensors")
    assert on_one_rank(_on_the_gpu_and_on_the_host, tmp_path) == [(True, True)] * 2


def test_nvfp4_equals_torchao(tmp_path):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    overall = torch.tensor(0.0013)
    packed = NVFP4Tensor.to_nvfp4(torch.randn(200, 256), per_tensor_scale=overall)
    stored = {"weight": packed.qdata, "weight_scale": packed.scale, "weight_scale_2": overall}
    assert_reads_as(tmp_path, stored, packed.dequantize(torch.float32))


def test_nvfp4_equals_compressed_tensors_with_its_reciprocal_scale(tmp_path):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    pairs, scales, overall = (
        torch.randint(256, (200, 128), dtype=torch.uint8),
        (torch.rand(200, 16) * 99).to(FP8),
        torch.tensor([770.0]),
    )
    arguments = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
    expected = dequantize(
        unpack_fp4_from_uint8(pairs, 200, 256, torch.float32),
        scales.float(),
        args=arguments,
        global_scale=overall,
        dtype=torch.float32,
    )
    assert_reads_as(
        tmp_path, {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": overall}, expected
    )


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_quantised_release_loads_in_slices_and_exports_as_plain_bf16(tmp_path, kind):
    _, plain = quantised_release(tmp_path / "source", kind)
    document = {"model": {"path": str(tmp_path / "source")}, "train": {"train_iters": 0}}
    command("train", document, parallel(tp=4, etp=4), into(tmp_path, export=True)).succeeded()
    # By value, with no tolerance: ModelOpt reads NVFP4's negative zero as zero.
    torch.testing.assert_close(read_safetensors(tmp_path / "hf"), plain, rtol=0, atol=0)
    assert "quant" not in (tmp_path / "hf" / "config.json").read_text()
    assert not (tmp_path / "hf" / "hf_quant_config.json").exists()


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_head_only_run_passes_the_quantised_trunk_through(base, tmp_path, kind):
    stored, plain = quantised_release(tmp_path / "source", kind)
    run = merged(base(), {"model": {"path": str(tmp_path / "source")}, "train": {"trainable": "mtp", "train_iters": 1}})
    command("train", run, parallel("Etttt|mL"), into(tmp_path / "head", export=True)).succeeded()
    folder = tmp_path / "head" / "hf"
    exported = read_safetensors(folder)
    head = {name: exported.pop(name) for name in list(exported) if name.startswith("mtp.")}
    assert_identical(exported, {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")})
    assert any(path.samefile(tmp_path / "source" / "a.safetensors") for path in folder.iterdir())
    assert head.keys() == {name for name in plain if name.startswith("mtp.")}
    assert all(tensor.dtype == torch.bfloat16 for tensor in head.values())
    assert not torch.equal(head["mtp.fc.weight"], plain["mtp.fc.weight"])
    lists = [
        json.loads((folder / "config.json").read_text())["quantization_config"][
            "modules_to_not_convert" if kind == "fp8" else "ignore"
        ]
    ]
    if kind == "nvfp4":
        lists.append(json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"])
    for excluded in lists:
        assert {"lm_head", *(name.removesuffix(".weight") for name, tensor in head.items() if tensor.ndim == 2)} <= set(
            excluded
        )

    # Once the trunk has trained, even in an earlier run, the source's is no longer the model's.
    command("train", run, {"train": {"trainable": "all"}}, into(tmp_path / "all")).succeeded()
    command(
        "train", run, {"model": {"path": str(tmp_path / "all")}}, into(tmp_path / "branch", export=True)
    ).succeeded()
    assert read_safetensors(tmp_path / "branch" / "hf").keys() == plain.keys()


@pytest.mark.parametrize(
    ("file", "section", "key"),
    [
        ("Qwen3.5-122B-A10B-FP8.json", "quantization_config", "modules_to_not_convert"),
        ("Qwen3.5-397B-A17B-NVFP4.json", "quantization_config", "ignore"),
        ("Qwen3.5-397B-A17B-NVFP4.hf_quant_config.json", "quantization", "exclude_modules"),
    ],
)
def test_released_exclusion_lists_gain_the_head_and_lose_nothing(shared_data, file, section, key):
    before, after = (json.loads((shared_data / "configs" / file).read_text())[section] for _ in range(2))
    exclude_head(
        after, ["mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.mlp.experts.3.up_proj.weight", "lm_head.weight"]
    )
    assert set(after.pop(key)) == {
        *before.pop(key),
        "mtp.fc",
        "mtp.layers.0.mlp.experts",
        "mtp.layers.0.mlp.experts.3.up_proj",
    }
    assert after == before
