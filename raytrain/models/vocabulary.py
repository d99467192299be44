"""A tokenizer for a domain: trained on its text, or a general one with the domain's commonest words added."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def trained(general: Any, kind: str, size: int, texts: Iterable[str]) -> Any:
    """It has the general tokenizer's special tokens, and lower-cases if that does."""
    old, known = general.backend_tokenizer, general.get_vocab()
    specials = sorted(set(general.all_special_tokens), key=known.__getitem__)
    unknown = general.unk_token or specials[0]
    settings: dict[str, Any] = {"vocab_size": size, "special_tokens": specials, "show_progress": False}
    trainer: trainers.Trainer
    if kind == "wordpiece":
        new, trainer = (
            tokenizers.Tokenizer(models.WordPiece(unk_token=unknown)),
            trainers.WordPieceTrainer(limit_alphabet=1000, **settings),
        )
        new.pre_tokenizer, new.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind == "bpe":
        new, trainer = (
            tokenizers.Tokenizer(models.BPE()),
            trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings),
        )
        new.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=not _is_byte_level(old))
        new.decoder = decoders.ByteLevel()
    else:
        new, trainer = tokenizers.Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token=unknown, **settings)
        new.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        new.decoder = decoders.Metaspace()
    if old.normalizer and old.normalizer.normalize_str("a b") == "a b":  # Llama's is what marks the spaces
        new.normalizer = old.normalizer
    elif not _is_byte_level(old):
        new.normalizer = normalizers.NFC()
    try:
        new.train_from_iterator(texts, trainer)
    except Exception as error:
        if type(error) is not Exception:  # the library's own have no class; any other came from `texts`
            raise
        raise InputError(f"vocabulary: {error}. Raise vocabulary.size.") from None
    single, pair = (_template(general, *probe) for probe in (["a"], ["a", "a"]))
    new.post_processor = processors.TemplateProcessing(
        single, pair, [(each, new.token_to_id(each)) for each in specials]
    )
    return _wrapped(new, general)


def extended(general: Any, count: int, texts: Iterable[str]) -> Any:
    """A new token stands only for a whole word, so every other word keeps its pieces."""
    old, known = general.backend_tokenizer, general.get_vocab()
    if not (isinstance(old.model, models.WordPiece) or _is_byte_level(old)):
        raise InputError(
            "Only a WordPiece or a byte-level BPE vocabulary can be extended. Train one with another kind."
        )
    ranking = tokenizers.Tokenizer(models.WordLevel())
    ranking.normalizer, ranking.pre_tokenizer = old.normalizer, old.pre_tokenizer
    ranking.train_from_iterator(
        texts, trainers.WordLevelTrainer(vocab_size=len(known) + 20 * count, min_frequency=2, show_progress=False)
    )
    ranks = ranking.get_vocab()
    missing = (word for word in sorted(ranks, key=ranks.__getitem__) if word not in known)
    words = [word for word in missing if old.decoder.decode([word]).removeprefix(" ").isalpha()][:count]
    tree = json.loads(old.to_str())
    if _is_byte_level(old):
        tree["model"]["vocab"] = known | {word: len(known) + number for number, word in enumerate(words)}
        tree["model"]["ignore_merges"] = True
    new = tokenizers.Tokenizer.from_str(json.dumps(tree))
    if not _is_byte_level(old):
        new.add_tokens([tokenizers.AddedToken(word, single_word=True, normalized=True) for word in words])
    return _wrapped(new, general)


def origins(general: Any, new: Any) -> tuple[list[list[int]], int]:
    """For each new token, the general one that spells the same or else its pieces; and how many are the same."""
    plain, old_ids, new_ids = Tokenizer(general, 8), general.get_vocab(), new.get_vocab()
    by_text = {text: old_ids[token] for token, text in _spelled(general).items()}
    alike = type(general.backend_tokenizer.model) is type(new.backend_tokenizer.model)
    found, shared = [[plain.unknown_id]] * len(new_ids), 0
    for token, text in _spelled(new).items():
        same = old_ids.get(token) if alike or token in general.all_special_tokens else by_text.get(text)
        shared += same is not None
        pieces = (
            [same]
            if same is not None
            else plain.encode([text])[0].tolist()
            if text.startswith(" ")
            else _within_a_word(text, by_text)
        )
        found[new_ids[token]] = pieces or [plain.unknown_id]
    return found, shared


def measured(tokenizer: Any, texts: Sequence[str]) -> dict[str, float]:
    """A word is what lies between spaces."""
    plain = Tokenizer(tokenizer, 8)
    rows, words = plain.encode(texts), sum(len(text.split()) for text in texts)
    pieces, unknown = sum(map(len, rows)), sum(int((row == tokenizer.unk_token_id).sum()) for row in rows)
    return {"tokens": plain.size, "pieces_per_word": pieces / words, "unknown": unknown / max(pieces, 1)}


def _spelled(tokenizer: Any) -> dict[str, str]:
    """Each token as it adds to a text: with a space before it if it opens a word."""
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.model, models.WordPiece):
        prefix = backend.model.continuing_subword_prefix
        return {
            each: each[len(prefix) :] if each.startswith(prefix) and each != prefix else f" {each}"
            for each in backend.get_vocab()
        }
    if _is_byte_level(backend):
        return {each: backend.decoder.decode([each]) for each in backend.get_vocab()}
    return {each: each.replace("▁", " ") for each in backend.get_vocab()}


def _within_a_word(text: str, by_text: dict[str, int]) -> list[int]:
    """The longest pieces, from the left. WordPiece has punctuation only as words."""
    pieces = []
    while text:
        length = next((n for n in range(len(text), 0, -1) if text[:n] in by_text), 1)
        pieces.append(by_text.get(text[:length], by_text.get(f" {text[0]}")))
        text = text[length:]
    return [piece for piece in pieces if piece is not None]


def _template(general: Any, *probe: str) -> list[str]:
    encoding, parts = general.backend_tokenizer.encode(*probe), list[str]()
    for token, text, segment in zip(encoding.tokens, encoding.sequence_ids, encoding.type_ids, strict=True):
        part = f"{token if text is None else '$' + 'AB'[text]}:{segment}"
        parts += [part] * (text is None or part not in parts)
    return parts


def _wrapped(backend: tokenizers.Tokenizer, general: Any) -> Any:
    """In the class that takes a tokenizer as it is. A model's own would build it anew, in its own way."""
    roles = {role: token for role in _ROLES if (token := getattr(general, role))}
    others = [token for token in general.all_special_tokens if token not in roles.values()]
    kept = {name: getattr(general, name) for name in ("model_input_names", "model_max_length", "padding_side")}
    return transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=others, **roles, **kept)


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return isinstance(backend.decoder, decoders.ByteLevel)
