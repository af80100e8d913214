"""A tokenizer for the tiny models, in which a token is its number."""

import tokenizers
import transformers

from tests.pool.models import VOCABULARY


def tokenizer(**fields):
    vocabulary = {"<pad>": 0, "?": 1, "<end>": 2} | {str(token): token for token in range(3, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fields = {"pad_token": "<pad>", "eos_token": "<end>", "model_max_length": 32} | fields
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **fields)
