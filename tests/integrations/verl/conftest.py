import functools
import string

import pytest

from harness import tiny

TEMPLATE = "{% for message in messages %}<{{ message.role[0] }}>{{ message.content }}.{% endfor %}"
GENERATION_PROMPT = "{% if add_generation_prompt %}<a>{% endif %}"


@pytest.fixture(scope="session")
def model_with_tokenizer(tmp_path_factory):
    """`model_with_tokenizer(**options)`: a folder whose tokenizer has a token for each character."""

    @functools.cache
    def write(**options):
        import tokenizers
        import transformers

        folder = tiny.write_model(tmp_path_factory.mktemp("model"), **options)
        vocabulary = {word: index for index, word in enumerate(string.ascii_letters + string.digits + " .,?+<>#")}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token=".", pad_token="#", chat_template=TEMPLATE + GENERATION_PROMPT
        ).save_pretrained(folder)
        return folder

    return write
