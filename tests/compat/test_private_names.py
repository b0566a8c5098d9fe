"""Megatron's private names are used only in `compat`, and every supported version has them."""

import ast
import pkgutil
from pathlib import Path

import pytest

import mcore_qwen35
from harness.ranks import on_one_rank

PACKAGE = Path(mcore_qwen35.__file__).parent
PRIVATE = {
    "parallel_state": ("_EMBEDDING_GROUP", "_EMBEDDING_GLOBAL_RANKS"),
    "tensor_parallel.random": ("_get_cuda_rng_state", "_set_cuda_rng_state"),
    "transformer.attention.SelfAttention": ("_apply_output_gate", "_checkpointed_attention_forward"),
    "pipeline_parallel.p2p_communication.P2PCommunicator": ("_communicate", "_communicate_shapes"),
    "optimizer.distrib_optimizer.DistributedOptimizer": ("_get_model_param_range_map",),
}


def missing():
    owners = {path: pkgutil.resolve_name(f"megatron.core.{path}") for path in PRIVATE}
    return [name for path, names in PRIVATE.items() for name in names if not hasattr(owners[path], name)]


@pytest.mark.versions
def test_this_megatron_has_each():
    assert on_one_rank(missing) == []


def test_no_other_package_names_one_or_imports_the_deprecated_gpt_model():
    names, found = {name for each in PRIVATE.values() for name in each}, set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            assert "models.gpt" not in (getattr(node, "module", None) or ""), path
            if {getattr(node, field, None) for field in ("attr", "name", "arg")} & names:
                found.add(path.relative_to(PACKAGE).parts[0])
    assert found == {"compat"}
