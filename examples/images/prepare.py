"""Draws shapes, writes questions about them, and makes a small Qwen3.5 with a vision tower. It downloads nothing."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

COLOURS = ("red", "green", "blue", "yellow")
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MODEL = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "image_token_id": SPECIAL.index("<|image_pad|>"),
    "text_config": {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    },
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
        "patch_size": 8,
    },
}


def drawn_row(path: Path, colour: str, generator: random.Random) -> dict[str, object]:
    image = Image.new("RGB", (48, 48), "white")
    left, top = generator.choices(range(20), k=2)
    ImageDraw.Draw(image).ellipse((left, top, left + 28, top + 28), fill=colour)
    image.save(path)
    messages = [
        {"role": "user", "content": "<image>What colour is the disc?"},
        {"role": "assistant", "content": f"The disc is {colour}."},
    ]
    return {"messages": messages, "images": [f"pictures/{path.name}"]}


def main(folder: Path) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    texts = ["user", "assistant"]
    for split, count in (("train", 200), ("test", 4)):
        paths = (folder / "pictures" / f"{split}-{number}.png" for number in range(count))
        rows = [drawn_row(path, COLOURS[number % 4], generator) for number, path in enumerate(paths)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        texts += [message["content"].removeprefix("<image>") for row in rows for message in row["messages"]]

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=320, show_progress=False, **options))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(MODEL, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
