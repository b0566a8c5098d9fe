"""The run that `capture` makes of a config, and its sizes. `plan` uses them too, so nothing here imports torch."""

from dataclasses import dataclass, replace
from pathlib import Path

from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import HIDDEN, layer_output
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.shapes import MIXERS, Block, linears
from mcore_qwen35.model.architecture.trainable import LoraSection, Trainable
from mcore_qwen35.model.drafters.mtp.settings import MtpSection
from mcore_qwen35.trainer.config.run import Run, resolve_run
from mcore_qwen35.trainer.config.schema import ParallelSection, RunConfig
from mcore_qwen35.weights.sources.models import locate_model

# The keys under `megatron:` that hold for the trunk in a capture. It runs as it is served, without the others.
TRUNK_SETTINGS = ("attention_backend", "deterministic_mode", "moe_router_dtype")
_MICROBATCH_SEQUENCES = 16
_MICROBATCH_TOKENS = 2**14


def drafters_run(config: RunConfig, store: Path, launched_ranks: int | None) -> Run:
    """Returns the run that would train from `store`, on ranks that are all data-parallel.

    Whatever a run on stored states refuses in the model or the data is then refused before the capture.
    """
    world = launched_ranks or config.cluster.world_size or 1
    drafter = config.train.trainable.drafter
    train = {"micro_batch_size": 1, "global_batch_size": world, "rampup_batch_size": None, "save_frozen": True}
    trainable = config.train.trainable if drafter else Trainable(language_model="frozen")
    sections = {
        "model": config.model.model_copy(update={"load_optimizer": False}),
        "parallel": ParallelSection(),
        "cluster": config.cluster.model_copy(update={"world_size": world}),
        "mtp": MtpSection(),
        "lora": LoraSection(),
        "train": config.train.model_copy(update=train | {"trainable": trainable}),
        "data": config.data.model_copy(update={"hidden_states": store, "hidden_state_layers": None}),
        "megatron": {name: value for name, value in config.megatron.items() if name in TRUNK_SETTINGS},
    }
    # With no output folder given, none of the run's own checkpoints can stand in for `model.path`.
    source = locate_model(config.model.path)
    return resolve_run(config.model_copy(update=sections), source=source)


def stored_names(run: Run) -> list[str]:
    """Returns the names of the trunk's tensors that the run's drafter and its losses read."""
    return [HIDDEN, *(layer_output(layer) for layer in sorted(run.placement.target_layers))]


def stored_shape(run: Run, rows: int) -> tuple[int, int, int]:
    """Returns the [seq, batch, hidden] of one rank's share of a micro-batch's states. Packed rows lie end to end."""
    sizes = run.sizes
    shares = sizes.cp * sizes.tp if sizes.sequence_parallel else sizes.cp
    columns = 1 if run.config.data.packing else rows
    seq = run.config.data.seq_length * rows // columns
    return seq // shares, columns, run.architecture.hidden_size


@dataclass(frozen=True)
class Capture:
    """What each rank of a capture runs."""

    run: Run  # the whole frozen trunk on one stage, which is never built as such
    target_layers: tuple[int, ...]
    names: list[str]  # of the tensors that are stored

    @classmethod
    def of(cls, job: Run) -> "Capture":
        """`job` is a run on stored states. Its parallel sizes play no part."""
        config = job.config
        micro_batch = max(1, min(_MICROBATCH_SEQUENCES, _MICROBATCH_TOKENS // config.data.seq_length))
        world = job.sizes.world
        sections = {
            "data": config.data.model_copy(update={"packing": True}),
            "train": config.train.model_copy(update={"trainable": Trainable(language_model="frozen", mtp="frozen")}),
            "mtp": MtpSection(num_steps=0),
            "megatron": {name: value for name, value in config.megatron.items() if name in TRUNK_SETTINGS},
            "ddp": {},
        }
        alone = replace(job.sizes, pp=1, tp=1, cp=1, ep=1, etp=1, sequence_parallel=False, rampup=None)
        sizes = replace(alone, micro_batch=micro_batch, global_batch=micro_batch * world)
        layout = Layout.even(job.architecture.num_layers, 1, mtp=False)
        placement = Placement(layout, job.architecture.tie_word_embeddings, frozen_trunk=True, mtp_steps=0)
        run = replace(job, config=config.model_copy(update=sections), placement=placement, sizes=sizes, drafter=None)
        return cls(run, job.placement.target_layers, stored_names(job))

    @property
    def microbatch_tokens(self) -> int:
        return self.run.sizes.micro_batch * self.run.config.data.seq_length

    @property
    def itemsize(self) -> int:
        return 4 if self.run.config.model.dtype == "float32" else 2

    @property
    def state_bytes(self) -> int:
        """Returns the bytes of one token's hidden state."""
        return self.run.architecture.hidden_size * self.itemsize

    @property
    def stored_bytes(self) -> int:
        """Returns the bytes that one token takes on the disk."""
        return len(self.names) * self.state_bytes

    @property
    def layer_bytes(self) -> int:
        """Returns the bytes of the largest slice: a decoder layer, or the embedding."""
        model = self.run.architecture
        mixer = max(_weights_of(model, MIXERS[kind]) for kind in set(model.layer_types))
        embedding = model.vocab_size * model.hidden_size
        return max(mixer + _weights_of(model, "mlp"), embedding) * self.itemsize

    def wave_tokens(self, memory_bytes: float) -> int:
        """Returns how many tokens pass through each layer in turn: their states fill half of what two layers leave."""
        spare_bytes = memory_bytes - 2 * self.layer_bytes
        return max(self.microbatch_tokens, int(spare_bytes / 2 / self.state_bytes))


def _weights_of(model: Architecture, block: Block) -> int:
    total = 0
    for linear in linears(model, block):
        copies = model.experts.num_experts if model.experts and linear.target == "experts" else 1
        total += copies * linear.inputs * linear.outputs
    return total
