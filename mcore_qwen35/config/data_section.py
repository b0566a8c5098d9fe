"""The keys under `data:`."""

from typing import Annotated, Literal

from pydantic import Field

from mcore_qwen35.config.values import MAX_SEQ_LENGTH, Positive, Section, UserPath, key, one_of

TooLong = Literal["truncate", "drop", "error"]

# They decide which sample stands at each position of a run, so a run that resumes may not change them.
ORDER_KEYS = ("data.seq_length", "data.shuffle", "data.packing", "data.too_long")


class DataSection(Section):
    train: UserPath | None = key(None, "A `.txt` file, or JSONL rows of `text` or `input_ids`. Training needs it.")
    valid: UserPath | None = key(None, "The same, for the validation loss.")
    seq_length: Annotated[Positive, Field(ge=2, le=MAX_SEQ_LENGTH)] = key(4096, "Tokens in a sequence.")
    shuffle: bool = key(True, "A new seeded order each epoch; else file order.")
    packing: bool = key(True, "Fill each sequence with several documents, which never see each other.")
    too_long: Annotated[TooLong, one_of(TooLong)] = key(
        "truncate", "For a token row past `seq_length`: `truncate`, `drop` or `error`. Text is split, never cut."
    )
    cache_dir: UserPath | None = key(None, "Where tokenised data is kept. Default: `output.dir/cache`.")
