"""What `data.hidden_states` asks of a run's other keys, and the layout that it leaves."""

from typing import Any

from mcore_qwen35.bridge.description import has_frozen_trunk
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.layout.syntax import expand, from_lists
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.trainer.config.schema import ParallelSection, RunConfig
from mcore_qwen35.weights.sources.models import ModelSource

NO_IMAGES = "Stored hidden states are for text only. Set data.images: false to ignore the images, or train online."


def check_stored_states(config: RunConfig, source: ModelSource, model: Architecture) -> None:
    """Refuses the settings that a run on stored hidden states can't honour."""
    if not config.data.hidden_states:
        if config.data.hidden_state_layers is not None:
            raise UserError("data.hidden_state_layers describes the files in data.hidden_states. Give both or neither.")
        return
    trainable = config.train.trainable
    if not has_frozen_trunk(trainable, model):
        raise UserError(
            f"data.hidden_states holds a frozen model's states, and train.trainable is {trainable}. "
            "Set it to mtp or dflash."
        )
    if config.model.init == "random":
        raise UserError(
            "Stored hidden states come from a trained model, and model.init is random. Name that model in "
            "model.path, with model.init: pretrained."
        )
    if config.data.images:
        raise UserError(NO_IMAGES)
    if source.checkpoint and source.checkpoint.manifest.has_vision:
        raise UserError(
            f"model.path: {source.checkpoint.folder} holds a vision tower, which a run on stored hidden states would "
            "lose. Export that checkpoint, and name the export."
        )
    if not config.train.save_frozen:
        raise UserError(
            "train.save_frozen: false reads the whole model for its checksums. With data.hidden_states, checkpoints "
            "hold no decoder layer in any case. Remove the key."
        )
    if config.megatron.get("overlap_moe_expert_parallel_comm"):
        raise UserError(
            "megatron.overlap_moe_expert_parallel_comm is not supported with data.hidden_states. Remove it."
        )
    if config.megatron.get("cuda_graph_impl", "none") != "none":
        raise UserError("megatron.cuda_graph_impl is not supported with data.hidden_states. Remove it.")


def _letters(written: Any) -> str:
    """Returns a written layout's symbols, expanded. It is empty for anything that is no layout, such as `auto`."""
    if written == "auto" or not isinstance(written, str | list):
        return ""
    text = written if isinstance(written, str) else from_lists(written)
    return "".join(symbol.letter for symbol in expand(text))


def is_without_trunk(written: Any) -> bool:
    """Returns whether a written layout is `mL` or `m|L`."""
    return _letters(written) in ("mL", "m|L")


def layout_without_trunk(parallel: ParallelSection) -> Layout:
    """Returns `mL` or `m|L`. Of a whole model's layout only that end is left, so one YAML serves both kinds of run."""
    written = parallel.pipeline_model_parallel_layout
    pp_size = parallel.pipeline_model_parallel_size
    if written in (None, "auto"):
        return Layout.without_trunk(loss_has_own_stage=pp_size == 2)
    letters = _letters(written)
    if letters.startswith("E"):
        whole = Layout.parse(written, pp_size).with_mtp()
        return Layout.without_trunk(loss_has_own_stage="m" not in whole.stages[-1])
    if not is_without_trunk(written):
        raise UserError(
            f"parallel.pipeline_model_parallel_layout is {written!r}. With data.hidden_states it must be mL or m|L, "
            "or a layout of the whole model."
        )
    layout = Layout.without_trunk(loss_has_own_stage="|" in letters)
    if pp_size not in (None, layout.pp_size):
        raise UserError(
            f"parallel.pipeline_model_parallel_size is {pp_size}, and the layout {layout} needs {layout.pp_size}. "
            "Remove the size."
        )
    return layout


def with_layout(config: RunConfig, layout: Layout) -> RunConfig:
    """Writes the layout into the config. Nothing is left for `auto` to choose."""
    parallel = {"pipeline_model_parallel_layout": str(layout), "pipeline_model_parallel_size": layout.pp_size}
    sections: dict[str, Any] = {"parallel": config.parallel.model_copy(update=parallel)}
    if config.mtp.loss_stage == "auto":
        sections["mtp"] = config.mtp.model_copy(update={"loss_stage": "last"})
    return config.model_copy(update=sections)
