"""A DFlash2 drafter, as its published config.json describes it."""

from typing import Any, ClassVar

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.drafters.dflash.config import DFlashConfig, new_config
from mcore_qwen35.model.drafters.dflash.settings import DflashSection, Width

# The published files name these without `.weight`, and serving engines load them only so.
CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")


class DFlash2Config(DFlashConfig):
    architecture: ClassVar[str] = "DFlash2DraftModel"

    conv_kernel_size: Width
    conv_group_size: Width
    selector_rank: Width
    selector_top_k: Width

    @property
    def dynamic_kernel_size(self) -> int:
        """Returns how many coefficients a slot makes for the two convolutions around one sublayer."""
        groups = self.hidden_size // self.conv_group_size
        return 2 * self.conv_kernel_size * groups

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().shapes
        for index in range(self.num_hidden_layers):
            for name in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
                shapes[f"{name}.base_kernel"] = (2, self.conv_kernel_size, self.hidden_size)
                shapes[f"{name}.kernel_projection.weight"] = (self.dynamic_kernel_size, self.hidden_size)
        for name in CODEBOOKS:
            shapes[name] = (self.vocab_size, self.selector_rank)
        shapes["candidate_selector.hidden_projection.weight"] = (self.selector_rank, self.hidden_size)
        return shapes

    def check_sizes(self, where: str) -> None:
        super().check_sizes(where)
        if self.hidden_size % self.conv_group_size:
            raise UserError(
                f"{where}conv_group_size is {self.conv_group_size}; it must divide hidden_size ({self.hidden_size})."
            )
        if self.conv_kernel_size > self.block_size:
            raise UserError(
                f"{where}conv_kernel_size is {self.conv_kernel_size}; "
                f"it must be at most block_size ({self.block_size})."
            )
        if self.selector_top_k > self.vocab_size:
            raise UserError(
                f"{where}selector_top_k is {self.selector_top_k}; it must be at most vocab_size ({self.vocab_size})."
            )


def new_dflash2_config(section: DflashSection, model: Architecture, text: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json of a new drafter. The added defaults are those of z-lab's drafter for Qwen3.8-27B."""
    with_block_size = section.model_copy(update={"block_size": section.block_size or 8})
    config = new_config(with_block_size, model, text)
    config["architectures"] = [DFlash2Config.architecture]
    # vLLM reads these only at this level.
    config["dflash_config"] |= {
        "conv_kernel_size": section.conv_kernel_size or 2,
        "conv_group_size": section.conv_group_size or 16,
        "selector_rank": section.selector_rank or min(256, model.hidden_size),
        "selector_top_k": section.selector_top_k or 16,
    }
    return config
