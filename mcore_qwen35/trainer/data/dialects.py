"""How other tools spell a row. To read another dialect, add its spellings here.

Names are written as `fold` returns them. Each group of columns says what it is read as, or why it is refused.
"""

from functools import lru_cache
from typing import Any, Literal

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import Format
from mcore_qwen35.trainer.data.values import is_blank, is_empty, structured

Place = Literal["role", "message", "pair", "part type", "part", "call", "tool", "column"]
Spellings = dict[str, tuple[str, ...]]  # by meaning

SWITCHES = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "masked")
WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_FLAGS = SWITCHES + WEIGHTS
_REASONING = ("reasoning_content", "reasoningcontent", "reasoning", "thinking")
_VERDICTS = ("label", "kto_tag")  # KTO's: false marks a bad answer
_TOOLS = ("tools", "functions", "available_tools")

SPELLINGS: dict[Place, Spellings] = {
    "role": {
        "system": ("system", "developer"),
        "user": ("user", "human"),
        "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatgpt"),
        "tool": ("tool", "observation", "function", "tool_response", "function_response", "ipython", "environment"),
        "call": ("function_call", "tool_call"),  # a call that is written as a message of its own
    },
    "message": {
        "role": ("role", "from"),
        "content": ("content", "value", "text", "refusal"),
        "reasoning": _REASONING,
        "calls": ("tool_calls", "function_call", "function_calls", "tool_call", "toolcalls", "functioncall"),
        "tools": _TOOLS,
        "images": ("images",),
        "flag": _FLAGS,
        "verdict": _VERDICTS,
        "spans": ("train_detail", "training_detail"),
        "id": ("id", "tool_call_id", "toolcallid", "call_id"),
    },
    # One object that holds a whole turn, such as {"human": ..., "assistant": ...}.
    "pair": {
        "system": ("system",),
        "user": ("human", "user", "input", "query", "prompt", "question"),
        "assistant": ("assistant", "gpt", "bot", "output", "response", "answer"),
    },
    "part type": {
        "text": ("text", "input_text", "output_text", "refusal"),
        "reasoning": _REASONING,
        "image": ("image", "image_url", "input_image"),
        "call": ("tool_use", "tool_call", "function_call"),
        "result": ("tool_result", "function_call_output"),
    },
    "part": {
        "type": ("type",),
        "value": ("text", "value", "content", "output", "refusal"),
        "reasoning": _REASONING,
        "image": ("bytes", "image", "image_url", "url", "path", "source"),
        "flag": _FLAGS,
        "id": ("id", "tool_use_id", "call_id", "signature", "cache_control"),
    },
    "call": {
        "type": ("type",),
        "function": ("function",),
        "name": ("name",),
        "arguments": ("arguments", "parameters", "args", "input"),
        "flag": _FLAGS,
        "id": ("id", "call_id", "index", "cache_control"),
    },
    "tool": {
        "parameters": ("parameters", "input_schema", "inputschema"),
        "transport": ("type", "cache_control"),  # A server leaves these out of the function's schema.
    },
    "column": {
        "messages": ("messages", "conversations", "conversation"),
        "prompt": ("prompt", "question", "query", "problem", "input"),
        "response": ("response", "completion", "output", "solution", "answer"),
        "input": ("input", "context"),
        "system": ("system", "system_prompt", "system_message", "system_instruction"),
        "tools": _TOOLS,
        "images": ("images", "image", "image_paths", "image_path"),
        "verdict": _VERDICTS,
        "variable": ("enable_thinking", "preserve_thinking", "reasoning_effort"),  # of the chat template
        "token mask": ("loss_mask", "completion_mask", "assistant_masks"),
        "token weights": ("loss_scale", "loss_weight", "loss_weights", "token_weights", "weight", "weights"),
        "document lengths": ("seq_lengths", "seq_lens", "seqlens", "sequence_lengths", "lengths", "doc_lens"),
        "document starts": ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens", "cu_seq_lens_q", "seq_start_id"),
        "document ids": ("document_ids", "doc_ids", "segment_ids", "sequence_ids", "seq_idx"),
    },
}
COLUMNS = SPELLINGS["column"]


def _own_names(*meanings: str) -> Spellings:
    """Makes each spelling a part of its own, for columns that a row may have several of."""
    return {name: (name,) for meaning in meanings for name in COLUMNS[meaning]}


IMAGES: Spellings = {"images": COLUMNS["images"]}
_CHAT: Spellings = {
    **IMAGES,
    **_own_names("variable"),
    "system": COLUMNS["system"],
    "tools": COLUMNS["tools"],
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_EXCHANGE: Spellings = {**_CHAT, "history": ("history",), "reasoning": ("reasoning_content",)}
_TOKENS: Spellings = {
    **IMAGES,
    **_own_names("token mask", "token weights", "document lengths", "document starts", "document ids"),
    "labels": ("labels", "label_ids"),
    "attention_mask": ("attention_mask",),
    "position_ids": ("position_ids", "positions"),
}
# The parts that each format needs, and those that it may have. The first format that fits a row is the file's.
FORMATS: dict[Format, tuple[Spellings, Spellings]] = {
    "tokens": ({"input_ids": ("input_ids",)}, _TOKENS),
    "messages": ({"messages": COLUMNS["messages"]}, _CHAT),
    "alpaca": (
        {"prompt": ("instruction",), "response": ("output", "response")},
        {**_EXCHANGE, "input": COLUMNS["input"]},
    ),
    "prompt_response": ({"prompt": COLUMNS["prompt"], "response": COLUMNS["response"]}, {**_EXCHANGE, "input": ()}),
    "text": ({"text": ("text",)}, {}),
}

# What a conversation would be wrong without. Where a format has no place for one of these, the row is refused, unless
# the conversation holds that text already.
UNPLACED: Spellings = {
    "question": (
        *COLUMNS["prompt"],
        *("instruction", "instructions", "context", "contexts", "passage", "passages", "article", "background"),
        *("document", "documents", "choices", "options", "attachments"),
        *("sql_context", "schema", "table", "evidence", "story"),
    ),
    "turns": (*COLUMNS["messages"], "history", "chat_history"),
    "reasoning": (
        *_REASONING,
        *("think", "thought", "thoughts", "cot", "complex_cot", "chain_of_thought", "rationale", "explanation"),
        *("reasoning_trace", "reasoning_details", "thinking_blocks"),
    ),
    "better answer": ("chosen", "chosen_messages", "chosen_response", "preferred_output", "corrected"),
    "calls": SPELLINGS["message"]["calls"],
    "media": ("video", "videos", "audio", "audios"),
}
# A request to an API has settings under some of those names, as in `thinking: {type: enabled}` or `reasoning: high`.
SETTING_KEYS = ("type", "enabled", "budget_tokens", "max_tokens", "effort", "summary", "temperature", "top_p", "top_k")
SETTING_VALUES = ("on", "off", "true", "false", "none", "minimal", "low", "medium", "high", "xhigh")
# They tell where a token row's answer begins. They are refused where no labels or mask say the same.
ANSWER_PLACES = (
    *("prompt_length", "prompt_len", "source_len", "context_length"),
    *("response_length", "response_start", "answer_start_idx", "completion_start"),
)
GROUNDING_PLACEHOLDERS = ("<ref-object>", "<bbox>")  # ms-swift fills them from the column `objects`
IMAGE_SIZE_VARIABLES = ("max_pixels", "min_pixels")  # ms-swift reads them from `chat_template_kwargs`
BAD_VERDICTS = ("0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected", "negative", "incorrect")

_MEANINGS = {
    place: {name: meaning for meaning, names in spellings.items() for name in names}
    for place, spellings in SPELLINGS.items()
}


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Names match in any case, and with spaces for underscores."""
    return name.strip().lower().replace(" ", "_")


def meaning_of(place: Place, name: object) -> str | None:
    return _MEANINGS[place].get(fold(str(name)))


class Fields:
    """The fields of a message, a part or a call, sorted by their meaning. A null field counts as absent."""

    def __init__(self, place: Place, written: dict[str, Any], where: str) -> None:
        self.where = where
        self.unknown: dict[str, Any] = {}
        self._known: dict[str, dict[str, Any]] = {}
        for name, value in written.items():
            if not isinstance(value, str) and is_blank(value):
                continue
            meaning = meaning_of(place, name)
            if meaning:
                self._known.setdefault(meaning, {})[name] = value
            else:
                self.unknown[name] = value

    def all(self, meaning: str) -> dict[str, Any]:
        """Returns the fields with this meaning, by the names that they were written with."""
        return self._known.get(meaning, {})

    def one(self, meaning: str) -> Any:
        """Returns the value with this meaning, or None."""
        return only_value(self.all(meaning), self.where)


def only_value(spelt: dict[str, Any], where: str) -> Any:
    """Returns what several spellings of one thing hold, or None. All that aren't empty must agree."""
    if len(spelt) < 2:
        return next(iter(spelt.values()), None)
    filled = [name for name, value in spelt.items() if not is_empty(value)]
    if not filled:
        return next(iter(spelt.values()))
    first, *others = filled
    for name in others:
        if _comparable(spelt[name]) != _comparable(spelt[first]):
            raise UserError(f"{where}: `{first}` and `{name}` mean the same, and hold different things. Keep one.")
    return spelt[first]


def _comparable(value: Any) -> Any:
    return structured(value.strip()) if isinstance(value, str) else value
