"""A vocabulary in which each word is one token."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

VOCABULARY = 200
SPECIAL = ["[pad]", "[end]", "[unknown]"]
WORDS = [f"word{number}" for number in range(VOCABULARY - len(SPECIAL))]


def tokenizer():
    ids = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    splitter = Tokenizer(models.WordLevel(ids, unk_token="[unknown]"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="[pad]",
        eos_token="[end]",
        unk_token="[unknown]",
        chat_template="{% for turn in messages %}{{ turn.content }}{% endfor %}",
    )


def sentence(shortest, longest):
    return "".join(
        f"{word} " for word in random.choices(WORDS, k=random.randint(shortest, longest))
    )
