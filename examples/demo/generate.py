"""Continues a prompt with transformers, from an exported folder."""

import logging
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar


def main(folder: str, prompt: str) -> None:
    logging.disable(logging.WARNING)
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=60, do_sample=True, top_k=10)
    print(f"transformers, from {folder}:\n{tokenizer.decode(output[0], skip_special_tokens=True)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
