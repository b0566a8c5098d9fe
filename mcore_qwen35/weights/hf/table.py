"""The one table between Megatron's checkpoint keys and Hugging Face's tensors, read in both directions.

Every difference between the two is an order of rows, so the table is runs of rows and nothing is ever computed.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT
from mcore_qwen35.model.architecture.language_model import Architecture, LayerType
from mcore_qwen35.weights.hf.boxes import Box

MTP_PREFIX = "mtp."  # in both namings
FLAT_PREFIX = "model."  # of the language model's tensors
WRAPPED_PREFIX = "model.language_model."  # the same, under a config that has `text_config`


class RowRange(NamedTuple):
    """Rows of a Hugging Face tensor. In a name, `{}` stands for the expert where each has a tensor of its own."""

    name: str
    start: int
    length: int


@dataclass(frozen=True)
class Entry:
    """A Megatron tensor, whose rows are its runs in order. For experts, that holds of each expert's matrix."""

    key: str
    runs: tuple[RowRange, ...]
    row_shape: tuple[int, ...]
    experts: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts,) * bool(self.experts) + (sum(run.length for run in self.runs), *self.row_shape)

    def links(self, box: Box) -> Iterator[tuple[Box, str, Box]]:
        """Yields each part of `box`, with the Hugging Face tensor and the box of it that hold the same elements."""
        axis = int(bool(self.experts))
        slabs = [box.along(0, box.offset[0] + index, 1) for index in range(box.shape[0])] if axis else [box]
        for slab in slabs:
            first_row = 0
            for name, start, length in self.runs:
                if part := slab.intersection(slab.along(axis, first_row, length)):
                    theirs = part.along(axis, part.offset[axis] - first_row + start, part.shape[axis])
                    if "{}" in name:
                        name, theirs = name.format(part.offset[0]), Box(theirs.offset[1:], theirs.shape[1:])
                    yield part, name, theirs
                first_row += length


@dataclass(frozen=True)
class Naming:
    """How one Hugging Face checkpoint spells the model."""

    prefix: str
    fused_experts: frozenset[str]  # the layers whose experts share two tensors
    interleaved_gdn: bool  # Qwen3-Next's in_proj_qkvz and in_proj_ba

    @classmethod
    def of_tensors(cls, names: Collection[str]) -> "Naming":
        """Releases of one model type differ in these, so the tensors' names decide."""
        wrapped = any(name.startswith(WRAPPED_PREFIX) for name in names)
        fused = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
        return cls(
            WRAPPED_PREFIX if wrapped else FLAT_PREFIX,
            frozenset(name.partition("mlp.experts.")[0] for name in names if name.endswith(fused)),
            any(".in_proj_qkvz." in name for name in names),
        )

    @classmethod
    def of_config(cls, config: dict[str, Any], num_layers: int, vision: bool = False) -> "Naming":
        """Returns the naming, with the experts as the first releases of the config's type have them."""
        if config["model_type"] == "qwen3_next":
            return cls(FLAT_PREFIX, frozenset(), True)
        prefix = WRAPPED_PREFIX if vision else FLAT_PREFIX
        return cls(prefix, frozenset(f"{prefix}layers.{index}." for index in range(num_layers)), False)


def weight_table(model: Architecture, naming: Naming, mtp: bool) -> dict[str, Entry]:
    hidden = model.hidden_size
    entries = [_same(EMBEDDING, f"{naming.prefix}embed_tokens.weight", model.vocab_size, hidden)]
    for index, kind in enumerate(model.layer_types):
        entries += _layer(f"decoder.layers.{index}.", f"{naming.prefix}layers.{index}.", kind, model, naming)
    entries.append(_same("decoder.final_layernorm.weight", f"{naming.prefix}norm.weight", hidden))
    if not model.tie_word_embeddings:
        entries.append(_same(OUTPUT, "lm_head.weight", model.vocab_size, hidden))
    if mtp:
        entries += [
            _same("mtp.layers.0.enorm.weight", "mtp.pre_fc_norm_embedding.weight", hidden),
            _same("mtp.layers.0.hnorm.weight", "mtp.pre_fc_norm_hidden.weight", hidden),
            _same("mtp.layers.0.eh_proj.weight", "mtp.fc.weight", hidden, 2 * hidden),
            *_layer("mtp.layers.0.transformer_layer.", "mtp.layers.0.", "full_attention", model, naming),
            _same("mtp.layers.0.final_layernorm.weight", "mtp.norm.weight", hidden),
        ]
    return {entry.key: entry for entry in entries}


def hugging_face_shapes(table: dict[str, Entry]) -> dict[str, tuple[int, ...]]:
    """Returns every Hugging Face tensor that the table covers, in the model's order."""
    rows: dict[str, int] = {}
    users: dict[str, Entry] = {}
    for entry in table.values():
        for name, _, length in entry.runs:
            rows[name], users[name] = rows.get(name, 0) + length, entry
    shapes: dict[str, tuple[int, ...]] = {}
    for name, entry in users.items():
        shape = (rows[name], *entry.row_shape)
        if "{}" in name:
            shapes |= {name.format(expert): shape for expert in range(entry.experts)}
        else:
            shapes[name] = (entry.experts, *shape) if entry.experts else shape
    return shapes


def _same(key: str, name: str, rows: int, *row_shape: int) -> Entry:
    return Entry(key, (RowRange(name, 0, rows),), row_shape)


def _under(key_prefix: str, name_prefix: str, entries: list[Entry]) -> list[Entry]:
    return [
        replace(
            entry,
            key=key_prefix + entry.key,
            runs=tuple(run._replace(name=name_prefix + run.name) for run in entry.runs),
        )
        for entry in entries
    ]


def _layer(key_prefix: str, name_prefix: str, kind: LayerType, model: Architecture, naming: Naming) -> list[Entry]:
    if kind == "full_attention":
        first, mixer = "linear_qkv", _under("self_attention.", "self_attn.", _attention(model))
    else:
        first, mixer = (
            "in_proj",
            _under("self_attention.", "linear_attn.", _gated_delta_net(model, naming.interleaved_gdn)),
        )
    if model.experts:
        norm, mlp = "pre_mlp_layernorm.weight", _mixture_of_experts(model, name_prefix in naming.fused_experts)
    else:
        norm, mlp = "mlp.linear_fc1.layer_norm_weight", _swiglu(model.hidden_size, model.intermediate_size or 0)
    entries = [
        _same(f"self_attention.{first}.layer_norm_weight", "input_layernorm.weight", model.hidden_size),
        *mixer,
        _same(norm, "post_attention_layernorm.weight", model.hidden_size),
        *_under("mlp.", "mlp.", mlp),
    ]
    return _under(key_prefix, name_prefix, entries)


def _attention(model: Architecture) -> list[Entry]:
    """q_proj holds each head's query, then its gate. Megatron holds a KV head's queries, their gates, key and value."""
    dim, per_kv_head = model.head_dim, model.num_attention_heads // model.num_key_value_heads
    runs = []
    for kv_head in range(model.num_key_value_heads):
        heads = range(kv_head * per_kv_head, (kv_head + 1) * per_kv_head)
        runs += [RowRange("q_proj.weight", (2 * head + is_gate) * dim, dim) for is_gate in (0, 1) for head in heads]
        runs += [RowRange(name, kv_head * dim, dim) for name in ("k_proj.weight", "v_proj.weight")]
    return [
        Entry("linear_qkv.weight", tuple(runs), (model.hidden_size,)),
        _same("q_layernorm.weight", "q_norm.weight", dim),
        _same("k_layernorm.weight", "k_norm.weight", dim),
        _same("linear_proj.weight", "o_proj.weight", model.hidden_size, model.num_attention_heads * dim),
    ]


def _gated_delta_net(model: Architecture, interleaved: bool) -> list[Entry]:
    heads = model.linear_num_value_heads
    keys, values = model.linear_num_key_heads * model.linear_key_head_dim, heads * model.linear_value_head_dim
    qkv = {"query": keys, "key": keys, "value": values}
    if interleaved:
        projections = {"in_proj_qkvz": qkv | {"z": values}, "in_proj_ba": {"beta": heads, "alpha": heads}}
    else:
        projections = {
            "in_proj_qkv": qkv,
            "in_proj_z": {"z": values},
            "in_proj_b": {"beta": heads},
            "in_proj_a": {"alpha": heads},
        }
    groups = model.linear_num_key_heads if interleaved else 1
    return [
        *(
            entry
            for name, parts in projections.items()
            for entry in _parts("in_proj", name, parts, groups, model.hidden_size)
        ),
        *_parts("conv1d", "conv1d", qkv, 1, 1, model.linear_conv_kernel_dim),
        _same("A_log", "A_log", heads),
        _same("dt_bias", "dt_bias", heads),
        _same("out_norm.weight", "norm.weight", model.linear_value_head_dim),
        _same("out_proj.weight", "out_proj.weight", model.hidden_size, values),
    ]


def _parts(module: str, name: str, parts: dict[str, int], groups: int, *row_shape: int) -> Iterator[Entry]:
    """Yields one Hugging Face tensor of `groups` groups of rows, each with its share of every part in turn."""
    stride, start = sum(parts.values()) // groups, 0
    for part, rows in parts.items():
        runs = tuple(RowRange(f"{name}.weight", group * stride + start, rows // groups) for group in range(groups))
        yield Entry(f"{module}.weight.{part}", runs, row_shape)
        start += rows // groups


def _swiglu(hidden: int, width: int) -> list[Entry]:
    return [
        Entry(
            "linear_fc1.weight",
            (RowRange("gate_proj.weight", 0, width), RowRange("up_proj.weight", 0, width)),
            (hidden,),
        ),
        _same("linear_fc2.weight", "down_proj.weight", hidden, width),
    ]


def _mixture_of_experts(model: Architecture, fused: bool) -> list[Entry]:
    assert model.experts
    hidden, count, width = model.hidden_size, model.experts.num_experts, model.experts.moe_intermediate_size
    together = [
        _same("linear_fc1.weight", "gate_up_proj", 2 * width, hidden),
        _same("linear_fc2.weight", "down_proj", hidden, width),
    ]
    routed = together if fused else _under("", "{}.", _swiglu(hidden, width))
    return [
        _same("router.weight", "gate.weight", count, hidden),
        *(replace(entry, experts=count) for entry in _under("experts.experts.", "experts.", routed)),
        *_under("shared_experts.", "shared_expert.", _swiglu(hidden, model.experts.shared_expert_intermediate_size)),
        _same("shared_experts.gate_weight", "shared_expert_gate.weight", 1, hidden),
    ]


Shapes = Mapping[str, tuple[int, ...]]


def whole_entries(shapes: Shapes, key_prefix: str, name_prefix: str) -> dict[str, Entry]:
    """Returns the tensors as rows of the weight table."""
    return {
        key_prefix + name: Entry(key_prefix + name, (RowRange(name_prefix + name, 0, shape[0]),), shape[1:])
        for name, shape in shapes.items()
    }
