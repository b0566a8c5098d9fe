"""The keys under `generate:` and `eval:`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mcore_qwen35.model.architecture.values import (
    MAX_SEQ_LENGTH,
    Count,
    Positive,
    Real,
    Section,
    UserPath,
    key,
    numbers,
    one_of,
)
from mcore_qwen35.trainer.config.data_section import Sources

MAX_DRAFTS = 64
MAX_REPEATS = 1000
_FROM_MODEL = "Default: the model's `generation_config.json`, else"

Length = Annotated[Positive, Field(le=MAX_SEQ_LENGTH)]
DraftSampling = Literal["greedy", "probabilistic"]
Share = Annotated[Real, Field(le=1)]
# vLLM writes -1 for no limit.
TopK = Annotated[Count, BeforeValidator(lambda value: 0 if value in (-1, "-1") else value)]
TokenIds = Annotated[list[Count], BeforeValidator(numbers)]


class GenerateSection(Section):
    prompts: Sources | None = key(
        None, "Rows of messages, text, questions or `input_ids`, named as `data.train` is. See [decoding](decoding.md)."
    )
    limit: Positive | None = key(None, "Decode only this many of the first prompts.")
    model: str | None = key(
        None, "A folder, Hub id or checkpoint to decode with. Default: the run's newest checkpoint, else `model.path`."
    )
    prompt_suffix: str = key("", "A line to add to each question, such as how to write the answer.")
    apply_chat_template: bool = key(True, "Put a text prompt in the chat template, as the user's message.")
    chat_template_kwargs: dict[str, Any] = key({}, "The template's variables, such as `{enable_thinking: false}`.")
    max_new_tokens: Length | None = key(None, f"{_FROM_MODEL} 32,768; or 256 if no token ends a row.")
    stop_token_ids: TokenIds | None = key(
        None, "Tokens that end a row; `[]` for none. Default: the model's and the tokenizer's end of sequence."
    )
    temperature: Annotated[Real, Field(le=1e6)] | None = key(None, f"0 is greedy. {_FROM_MODEL} 0.")
    top_k: TopK | None = key(None, f"0 keeps all tokens. {_FROM_MODEL} 0.")
    top_p: Annotated[Share, Field(gt=0)] | None = key(None, f"{_FROM_MODEL} 1.")
    min_p: Share | None = key(
        None, f"Drop tokens whose probability is below this share of the likeliest token's. {_FROM_MODEL} 0."
    )
    repetition_penalty: Annotated[Real, Field(gt=0, le=100)] | None = key(
        None, f"As in transformers, for each token of the prompt and the output. {_FROM_MODEL} 1."
    )
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = key(
        None, f"Subtracted from the logit of each token that the row has generated. {_FROM_MODEL} 0."
    )
    use_generation_config: bool = key(True, "If false, only the stop tokens come from `generation_config.json`.")
    seed: Annotated[Count, Field(lt=2**31)] = key(1234, "For sampling.")
    drafter: str | None = key(
        None,
        "`mtp`, `none`, a [DFlash](head.md#dflash) folder or Hub id, or `dflash`: the checkpoint's. "
        "Default: the run's.",
    )
    num_speculative_tokens: Annotated[Count, Field(le=MAX_DRAFTS)] | None = key(
        None, f"Tokens drafted in a round, up to {MAX_DRAFTS}. Default: 3, or DFlash's whole block."
    )
    draft_sample_method: Annotated[DraftSampling, one_of(DraftSampling)] = key(
        "greedy", "As in vLLM: `greedy` drafts the likeliest tokens, and `probabilistic` samples them at `temperature`."
    )
    batch_size: Annotated[Positive, Field(le=4096)] = key(
        32, "Requests in a group, which goes through the pipeline as one batch."
    )
    overlap: bool = key(
        True, "Keep a group in flight for each pipeline rank, and one for the drafter. If false, only one."
    )
    prefix_reuse: bool = key(True, "Compute a prefix that several prompts share only once.")
    prefill_tokens: Length = key(2048, "The most prompt tokens in a round, which bounds the activations.")
    output_dir: UserPath | None = key(None, "Where the results go. Default: `output.dir`.")


class EvalSection(Section):
    repeats: Annotated[Positive, Field(le=MAX_REPEATS)] = key(1, "Passes over the prompts, each with its own draws.")
    compare_plain: bool = key(True, "Time one more pass with no drafts.")
    min_accuracy: Share | None = key(None, "Exit with status 1 if the mean accuracy, from 0 to 1, is below this.")
    min_acceptance_length: Real | None = key(None, "Exit with status 1 if the acceptance length is below this.")
