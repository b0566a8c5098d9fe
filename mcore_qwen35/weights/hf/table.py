"""The one table between Megatron's checkpoint keys and Hugging Face's tensors, read in both directions.

The two differ only in how rows are grouped and ordered. So each entry lists ranges of rows ("runs"), and converting
only ever copies values.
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

Shapes = Mapping[str, tuple[int, ...]]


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
    experts: int = 0  # how many are stacked on a first axis; 0 if there is no such axis

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(run.length for run in self.runs)
        if self.experts:
            return (self.experts, rows, *self.row_shape)
        return (rows, *self.row_shape)

    def links(self, box: Box) -> Iterator[tuple[Box, str, Box]]:
        """Yields each part of `box`, with the Hugging Face tensor and the box of it that hold the same elements."""
        row_axis = 1 if self.experts else 0
        slabs = box.slabs() if self.experts else [box]
        for slab in slabs:
            first_row = 0  # of the run, in the Megatron tensor
            for run in self.runs:
                part = slab.intersection(slab.along(row_axis, first_row, run.length))
                if part:
                    hf_row = run.start + part.offset[row_axis] - first_row
                    hf_box = part.along(row_axis, hf_row, part.shape[row_axis])
                    if "{}" in run.name:  # The expert's own tensor has no axis for experts.
                        expert = part.offset[0]
                        yield part, run.name.format(expert), Box(hf_box.offset[1:], hf_box.shape[1:])
                    else:
                        yield part, run.name, hf_box
                first_row += run.length


@dataclass(frozen=True)
class Naming:
    """The choices of tensor names and layout in which Hugging Face checkpoints differ."""

    prefix: str  # of the language model's tensors
    fused_experts: frozenset[str]  # prefixes of the layers whose experts are stacked in gate_up_proj and down_proj
    interleaved_gdn: bool  # Qwen3-Next's in_proj_qkvz and in_proj_ba

    @classmethod
    def of_tensors(cls, names: Collection[str]) -> "Naming":
        """Releases of one model type differ in these, so the tensors' names decide."""
        is_wrapped = any(name.startswith(WRAPPED_PREFIX) for name in names)
        stacked = [name for name in names if name.endswith(("mlp.experts.gate_up_proj", "mlp.experts.down_proj"))]
        return cls(
            prefix=WRAPPED_PREFIX if is_wrapped else FLAT_PREFIX,
            fused_experts=frozenset(name.partition("mlp.experts.")[0] for name in stacked),
            interleaved_gdn=any(".in_proj_qkvz." in name for name in names),
        )

    @classmethod
    def of_config(cls, config: dict[str, Any], num_layers: int, vision: bool = False) -> "Naming":
        """Returns the naming of the first releases of the config's model type, for a model that has no weights."""
        if config["model_type"] == "qwen3_next":
            return cls(FLAT_PREFIX, fused_experts=frozenset(), interleaved_gdn=True)
        prefix = WRAPPED_PREFIX if vision else FLAT_PREFIX
        layers = frozenset(f"{prefix}layers.{index}." for index in range(num_layers))
        return cls(prefix, fused_experts=layers, interleaved_gdn=False)


def weight_table(model: Architecture, naming: Naming, mtp: bool) -> dict[str, Entry]:
    """Returns an entry for each of the language model's tensors, by Megatron's key, in the model's order.

    Args:
        model: The architecture.
        naming: The Hugging Face side's names.
        mtp: Whether to include the MTP head.
    """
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
    entry_of: dict[str, Entry] = {}  # any entry that reads the tensor
    for entry in table.values():
        for name, _, length in entry.runs:
            rows[name] = rows.get(name, 0) + length
            entry_of[name] = entry
    shapes: dict[str, tuple[int, ...]] = {}
    for name, entry in entry_of.items():
        shape = (rows[name], *entry.row_shape)
        if "{}" in name:
            shapes |= {name.format(expert): shape for expert in range(entry.experts)}
        elif entry.experts:
            shapes[name] = (entry.experts, *shape)
        else:
            shapes[name] = shape
    return shapes


def _same(key: str, name: str, rows: int, *row_shape: int) -> Entry:
    """Returns the entry of a tensor that is only renamed."""
    return Entry(key, (RowRange(name, 0, rows),), row_shape)


def _under(key_prefix: str, name_prefix: str, entries: list[Entry]) -> list[Entry]:
    """Puts one prefix before the entries' Megatron keys, and another before their Hugging Face names."""
    prefixed = []
    for entry in entries:
        runs = tuple(run._replace(name=name_prefix + run.name) for run in entry.runs)
        prefixed.append(replace(entry, key=key_prefix + entry.key, runs=runs))
    return prefixed


def _layer(key_prefix: str, name_prefix: str, kind: LayerType, model: Architecture, naming: Naming) -> list[Entry]:
    """Megatron keeps a norm's weight in the linear layer that follows it, except before a mixture of experts."""
    if kind == "full_attention":
        input_norm = "self_attention.linear_qkv.layer_norm_weight"
        mixer = _under("self_attention.", "self_attn.", _attention(model))
    else:
        input_norm = "self_attention.in_proj.layer_norm_weight"
        mixer = _under("self_attention.", "linear_attn.", _gated_delta_net(model, naming.interleaved_gdn))
    if model.experts:
        mlp_norm = "pre_mlp_layernorm.weight"
        mlp = _mixture_of_experts(model, fused=name_prefix in naming.fused_experts)
    else:
        mlp_norm = "mlp.linear_fc1.layer_norm_weight"
        mlp = _swiglu(model.hidden_size, model.intermediate_size or 0)
    entries = [
        _same(input_norm, "input_layernorm.weight", model.hidden_size),
        *mixer,
        _same(mlp_norm, "post_attention_layernorm.weight", model.hidden_size),
        *_under("mlp.", "mlp.", mlp),
    ]
    return _under(key_prefix, name_prefix, entries)


def _attention(model: Architecture) -> list[Entry]:
    """q_proj holds each head's query, then its gate. Megatron holds a KV head's queries, their gates, key and value."""
    dim = model.head_dim
    per_kv_head = model.num_attention_heads // model.num_key_value_heads
    runs = []
    for kv_head in range(model.num_key_value_heads):
        heads = range(kv_head * per_kv_head, (kv_head + 1) * per_kv_head)
        queries = [RowRange("q_proj.weight", 2 * head * dim, dim) for head in heads]
        gates = [RowRange("q_proj.weight", (2 * head + 1) * dim, dim) for head in heads]
        key = RowRange("k_proj.weight", kv_head * dim, dim)
        value = RowRange("v_proj.weight", kv_head * dim, dim)
        runs += [*queries, *gates, key, value]
    return [
        Entry("linear_qkv.weight", tuple(runs), (model.hidden_size,)),
        _same("q_layernorm.weight", "q_norm.weight", dim),
        _same("k_layernorm.weight", "k_norm.weight", dim),
        _same("linear_proj.weight", "o_proj.weight", model.hidden_size, model.num_attention_heads * dim),
    ]


def _gated_delta_net(model: Architecture, interleaved: bool) -> list[Entry]:
    heads = model.linear_num_value_heads
    key_rows = model.linear_num_key_heads * model.linear_key_head_dim
    value_rows = heads * model.linear_value_head_dim
    qkv = {"query": key_rows, "key": key_rows, "value": value_rows}
    if interleaved:
        projections = {"in_proj_qkvz": qkv | {"z": value_rows}, "in_proj_ba": {"beta": heads, "alpha": heads}}
    else:
        projections = {
            "in_proj_qkv": qkv,
            "in_proj_z": {"z": value_rows},
            "in_proj_b": {"beta": heads},
            "in_proj_a": {"alpha": heads},
        }
    groups = model.linear_num_key_heads if interleaved else 1
    in_proj: list[Entry] = []
    for name, parts in projections.items():
        in_proj += _parts("in_proj", name, parts, groups, row_shape=(model.hidden_size,))
    return [
        *in_proj,
        *_parts("conv1d", "conv1d", qkv, groups=1, row_shape=(1, model.linear_conv_kernel_dim)),
        _same("A_log", "A_log", heads),
        _same("dt_bias", "dt_bias", heads),
        _same("out_norm.weight", "norm.weight", model.linear_value_head_dim),
        _same("out_proj.weight", "out_proj.weight", model.hidden_size, value_rows),
    ]


def _parts(module: str, name: str, parts: dict[str, int], groups: int, row_shape: tuple[int, ...]) -> Iterator[Entry]:
    """Yields an entry for each part of one Hugging Face tensor, since Megatron's checkpoint has a key for each.

    Args:
        module: Megatron's module.
        name: Hugging Face's module.
        parts: Each part's number of rows, in order.
        groups: How many groups the tensor's rows are interleaved in. Each has its share of every part in turn.
        row_shape: The shape of one row.
    """
    rows_per_group = sum(parts.values()) // groups
    start = 0  # of the part, within a group
    for part, rows in parts.items():
        length = rows // groups
        runs = tuple(RowRange(f"{name}.weight", group * rows_per_group + start, length) for group in range(groups))
        yield Entry(f"{module}.weight.{part}", runs, row_shape)
        start += length


def _swiglu(hidden: int, width: int) -> list[Entry]:
    gate = RowRange("gate_proj.weight", 0, width)
    up = RowRange("up_proj.weight", 0, width)
    return [
        Entry("linear_fc1.weight", (gate, up), (hidden,)),
        _same("linear_fc2.weight", "down_proj.weight", hidden, width),
    ]


def _mixture_of_experts(model: Architecture, fused: bool) -> list[Entry]:
    assert model.experts
    hidden = model.hidden_size
    count = model.experts.num_experts
    width = model.experts.moe_intermediate_size
    if fused:
        one_expert = [
            _same("linear_fc1.weight", "gate_up_proj", 2 * width, hidden),
            _same("linear_fc2.weight", "down_proj", hidden, width),
        ]
    else:
        one_expert = _under("", "{}.", _swiglu(hidden, width))
    routed = [replace(entry, experts=count) for entry in one_expert]
    return [
        _same("router.weight", "gate.weight", count, hidden),
        *_under("experts.experts.", "experts.", routed),
        *_under("shared_experts.", "shared_expert.", _swiglu(hidden, model.experts.shared_expert_intermediate_size)),
        _same("shared_experts.gate_weight", "shared_expert_gate.weight", 1, hidden),
    ]


def whole_entries(shapes: Shapes, key_prefix: str, name_prefix: str) -> dict[str, Entry]:
    """Returns entries for tensors whose Megatron keys and Hugging Face names differ only in their prefixes."""
    entries = [_same(key_prefix + name, name_prefix + name, *shape) for name, shape in shapes.items()]
    return {entry.key: entry for entry in entries}
