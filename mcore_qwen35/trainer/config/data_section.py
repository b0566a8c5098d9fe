"""The keys under `data:`."""

import math
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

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

TooLong = Literal["auto", "truncate", "drop", "error"]
Turns = Literal["auto", "all", "last", "each"]
Format = Literal["auto", "text", "tokens", "messages", "alpaca", "prompt_response"]

# They decide which sample stands at each position of a run, so a run that resumes may not change them.
# Every other key that does so changes the data's digest.
ORDER_KEYS = ("data.seq_length", "data.shuffle", "data.packing", "data.too_long")


def _text(value: Any) -> Any:
    return str(value) if type(value) is int or isinstance(value, os.PathLike) else value


Name = Annotated[str, BeforeValidator(_text), Field(min_length=1)]


class Columns(Section):
    """The file's name for each part of a row."""

    text: Name | None = None
    input_ids: Name | None = None
    labels: Name | None = None
    messages: Name | None = None
    tools: Name | None = None
    system: Name | None = None
    prompt: Name | None = None
    input: Name | None = None
    reasoning: Name | None = None
    response: Name | None = None
    images: Name | None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Source(Section):
    path: Annotated[Name, AfterValidator(os.path.expanduser)]
    weight: Annotated[Real, Field(gt=0)] | None = None
    format: Annotated[Format, one_of(Format, sharegpt="messages", openai="messages", chat="messages")] = "auto"
    columns: Columns = Columns()
    ignore_columns: Annotated[tuple[Name, ...], BeforeValidator(_listed)] = ()
    name: Name | None = None
    subset: Name | None = None  # these two are a Hugging Face dataset's
    split: Name | None = None


def _sources(value: Any) -> Any:
    """A path or a source stands for a list of one, and a key with no value has its default."""
    listed = value if isinstance(value, list | tuple) else [value]
    if not listed:
        raise ValueError("it must name at least one source")
    sources = []
    for source in listed:
        if isinstance(source, dict):
            sources.append({name: setting for name, setting in source.items() if setting is not None})
        else:
            sources.append({"path": source})
    return sources


def _shares(value: Any) -> str:
    parts = value if isinstance(value, list) else re.split(r"\s*[,/]\s*|\s+", str(value).strip())
    try:
        shares = [float(str(part)) for part in parts]
    except ValueError:
        shares = []
    if not (1 <= len(shares) <= 3 and shares[0] > 0 and all(0 <= share < math.inf for share in shares)):
        raise ValueError("it must be the shares of training, validation and test documents, such as 98,2,0")
    return ",".join(str(part) for part in parts)


def _as_written(sources: tuple[Source, ...]) -> Any:
    """A single source with nothing but a path is written as that path."""
    written = [source.model_dump(exclude_defaults=True) for source in sources]
    if len(written) == 1 and list(written[0]) == ["path"]:
        return written[0]["path"]
    return written


Sources = Annotated[tuple[Source, ...], BeforeValidator(_sources), PlainSerializer(_as_written)]


class DataSection(Section):
    train: Sources | None = key(
        None,
        "A file, a glob, a `.bin`/`.idx` prefix or a Hugging Face dataset; or a list of "
        "`{path, weight, format, columns, ignore_columns, name, subset, split}`. "
        "See [data](data.md). Training needs it.",
    )
    valid: Sources | None = key(None, "The same, without weights, for the validation loss of each source.")
    split: Annotated[str, BeforeValidator(_shares)] | None = key(
        None, "In place of `valid`: the training, validation and unused shares of each source's documents, as `98,2,0`."
    )
    seq_length: Annotated[Positive, Field(ge=2, le=MAX_SEQ_LENGTH)] = key(4096, "Tokens in a sequence.")
    shuffle: bool = key(True, "Use a new seeded order in each epoch. If false, keep the files' order.")
    packing: bool = key(True, "Fill each sequence with several documents, which never attend to each other.")
    too_long: Annotated[TooLong, one_of(TooLong)] = key(
        "auto",
        "For a conversation or token row past `seq_length`: `truncate`, `drop` or `error`. `auto` truncates, but "
        "refuses to cut over 5% of the supervised tokens. Text is split, never cut.",
    )
    chat_template: UserPath | None = key(None, "A Jinja file to render conversations with. Default: the tokenizer's.")
    supervised_turns: Annotated[Turns, one_of(Turns)] = key(
        "auto",
        "Which assistant turns are supervised: `all`, the `last`, or `each` in a sample of its own. `auto` is `all`, "
        "but `each` for a row whose reasoning the template would leave out.",
    )
    supervise_empty_think: bool = key(True, "Supervise the empty think block that opens a reply with no reasoning.")
    drop_null_arguments: bool | None = key(
        None,
        "Leave out a tool call's null arguments, which Arrow adds as padding. Default: unless the tool's schema allows "
        "null. `false` takes a call exactly as it is written.",
    )
    images: bool | None = key(
        None, "Whether to load the vision tower; `false` ignores image columns. Default: if a row has an image."
    )
    image_dir: UserPath | None = key(
        None, "Where relative image paths begin. Default: the data file's folder, else the working directory."
    )
    image_max_pixels: Positive | None = key(
        None, "Larger [images](data.md#images) are scaled down to this many pixels. Default: the model's processor's."
    )
    hidden_states: UserPath | None = key(
        None, "Train the head or the drafter from [stored hidden states](hidden-states.md), with no decoder layer."
    )
    hidden_state_layers: Annotated[list[Count], BeforeValidator(numbers)] | None = key(
        None, "Only for [states that vLLM wrote](hidden-states.md#states-from-speculators): the layer ids it was given."
    )
    cache_dir: UserPath | None = key(None, "Where tokenised data is kept. Default: `output.dir/cache`.")
