"""Which drafter `generate` and `eval` use, and how many tokens it drafts."""

from dataclasses import dataclass

from mcore_qwen35.config.architecture import Architecture
from mcore_qwen35.config.dflash import Drafter, open_drafter, read_drafter
from mcore_qwen35.config.model_source import ModelSource
from mcore_qwen35.config.schema import RunConfig
from mcore_qwen35.errors import UserError

KEY = "generate.drafter"


@dataclass(frozen=True)
class Drafting:
    drafts: int  # in a round
    dflash: Drafter | None = None  # in place of the MTP head
    folder: str | None = None  # of its weights, unless they are in the model's checkpoint


def wants_mtp(config: RunConfig) -> bool:
    name = config.generate.drafter
    return name.lower() == "mtp" if name else not config.train.trainable.dflash


def resolve_drafting(config: RunConfig, source: ModelSource, model: Architecture) -> Drafting:
    name, count = config.generate.drafter, config.generate.num_speculative_tokens
    if name and name.lower() == "none":
        return Drafting(0)
    if wants_mtp(config):
        if not config.mtp.num_steps and (name or count):
            raise UserError(
                f"Drafts need the MTP head, which mtp.num_steps: 0 leaves out. Set that to 1, or {KEY}: none."
            )
        return Drafting((3 if count is None else count) if config.mtp.num_steps else 0)
    if name and name != "dflash":
        try:
            drafter = open_drafter(name, KEY, model)
        except UserError as error:
            raise UserError(str(error).replace("is no folder", "is not mtp, dflash or none, and no folder")) from None
    elif source.checkpoint and source.checkpoint.manifest.dflash:
        name, drafter = None, read_drafter(source.checkpoint.manifest.dflash, model, f"{source.name}: ")
    else:
        raise UserError(
            f"{source.name} is no checkpoint with a DFlash drafter. Train one first, or set {KEY} to a drafter's "
            "folder, mtp or none."
        )
    if count and count >= drafter.block_size:
        raise UserError(
            f"generate.num_speculative_tokens is {count}, and a drafter of block_size {drafter.block_size} drafts up "
            f"to {drafter.block_size - 1}. Lower it, or leave it out."
        )
    return Drafting(0) if count == 0 else Drafting(count or drafter.block_size - 1, drafter, name)
