"""A tiny tokenizer of each family, for tests of where pieces begin and end."""

import json

import tokenizers
import transformers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from tests.rigs import models
from tests.rigs.corpora import WORDS

_TEXT = [" ".join(WORDS), "\n".join(WORDS), "a:\n\n", "a:\n    b 12"] * 4


def byte_level():
    """As GPT-2's. It has pieces for two line breaks, and for a line break with an indent."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(_TEXT, 900, special_tokens=["<|endoftext|>"], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return _with_turns(transformers.GPT2Tokenizer(vocab=model["vocab"], merges=[*map(tuple, model["merges"])]))


def sentencepiece(prepends_by_normalizing=False, closes=False):
    """As Llama 2's, in its present form or its older one, which also puts a space after each special token."""
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([text.replace("\n", " ") for text in _TEXT], 500, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    pieces = dict.fromkeys(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]])
    vocab, merges = {piece: number for number, piece in enumerate(pieces)}, [*map(tuple, model["merges"])]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if prepends_by_normalizing:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>" if closes else "<s> $A", "<s> $A <s> $B", [("<s>", 1), ("</s>", 2)]
    )
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return _with_turns(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names))


def _with_turns(tokenizer):
    """`<|bot|>` swallows the spaces after it, as Phi-3's tokens do."""
    turns = [AddedToken(name, special=True, normalized=False) for name in ("<|user|>", "<|end|>")]
    tokenizer.add_tokens([*turns, AddedToken("<|bot|>", special=True, normalized=False, rstrip=True)], True)
    return tokenizer


FAMILIES = {
    "byte-level": byte_level,
    "metaspace": sentencepiece,
    "prepend": lambda: sentencepiece(prepends_by_normalizing=True),
    "unigram": lambda: _with_turns(models.with_sentinels()),
    "wordpiece": lambda: _with_turns(models.wordpiece()),
}
