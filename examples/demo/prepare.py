"""Writes the demo's text, a tokenizer fitted to it, and the config of a small Qwen3.5 MoE. It downloads nothing."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END_OF_TEXT = "<|endoftext|>"
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MODEL = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 1024,
    "eos_token_id": 0,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
    "mtp_num_hidden_layers": 1,
}


def main(folder: Path) -> None:
    # Python's help topics repeat each other, so a paragraph is kept only the first time that it appears.
    seen: set[str] = set()
    documents = []
    for topic in topics.values():
        paragraphs = [text for text in dict.fromkeys(topic.split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        documents += ["\n\n".join(paragraphs[start : start + 8]) for start in range(0, len(paragraphs), 8)]
    splits = {"train": [text for index, text in enumerate(documents) if index % 20], "valid": documents[::20]}

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=MODEL["vocab_size"],
        special_tokens=[END_OF_TEXT, TURN_START, TURN_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(splits["train"], trainer)

    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT})
    )
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    ends = [tokenizer.token_to_id(token) for token in (END_OF_TEXT, TURN_END)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    (folder / "config.json").write_text(json.dumps(MODEL, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
