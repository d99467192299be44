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


def train_tokenizer(general: Any, kind: str, size: int, texts: Iterable[str]) -> Any:
    """Train a tokenizer that has the general one's special tokens, and that lower-cases if the general one does."""
    old = general.backend_tokenizer
    known = general.get_vocab()
    specials = sorted(set(general.all_special_tokens), key=known.__getitem__)
    unknown = general.unk_token or specials[0]
    settings: dict[str, Any] = {"vocab_size": size, "special_tokens": specials, "show_progress": False}
    trainer: trainers.Trainer
    if kind == "wordpiece":
        new = tokenizers.Tokenizer(models.WordPiece(unk_token=unknown))
        trainer = trainers.WordPieceTrainer(limit_alphabet=1000, **settings)
        new.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        new.decoder = decoders.WordPiece()
    elif kind == "bpe":
        new = tokenizers.Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings)
        new.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=not _is_byte_level(old))
        new.decoder = decoders.ByteLevel()
    else:
        new = tokenizers.Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token=unknown, **settings)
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
    single = _template(general, "a")
    pair = _template(general, "a", "a")
    new.post_processor = processors.TemplateProcessing(
        single, pair, [(each, new.token_to_id(each)) for each in specials]
    )
    return _wrap(new, general)


def extend_tokenizer(general: Any, count: int, texts: Iterable[str]) -> Any:
    """Add the `count` commonest words that the general tokenizer lacks.

    A new token stands only for a whole word, so every other word is tokenized as before.
    """
    old = general.backend_tokenizer
    known = general.get_vocab()
    if not (isinstance(old.model, models.WordPiece) or _is_byte_level(old)):
        raise InputError(
            "Only a WordPiece or a byte-level BPE vocabulary can be extended. Train one with another kind."
        )
    ranking = tokenizers.Tokenizer(models.WordLevel())
    ranking.normalizer = old.normalizer
    ranking.pre_tokenizer = old.pre_tokenizer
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
    return _wrap(new, general)


def token_origins(general: Any, new: Any) -> tuple[list[list[int]], int]:
    """Return the ids in the general tokenizer that spell each new token, and how many tokens the two share."""
    plain = Tokenizer(general, 8)
    old_ids = general.get_vocab()
    new_ids = new.get_vocab()
    by_text = {text: old_ids[token] for token, text in _token_texts(general).items()}
    same_kind = type(general.backend_tokenizer.model) is type(new.backend_tokenizer.model)
    origins = [[plain.unknown_id]] * len(new_ids)
    shared = 0
    for token, text in _token_texts(new).items():
        same = old_ids.get(token) if same_kind or token in general.all_special_tokens else by_text.get(text)
        if same is not None:
            shared += 1
            ids = [same]
        elif text.startswith(" "):
            ids = plain.encode([text])[0].tolist()
        else:
            ids = _longest_matches(text, by_text)
        origins[new_ids[token]] = ids or [plain.unknown_id]
    return origins, shared


def measure(tokenizer: Any, texts: Sequence[str]) -> dict[str, float]:
    """Return the vocabulary's size, the tokens per word and the share of unknown tokens. Spaces separate words."""
    plain = Tokenizer(tokenizer, 8)
    rows = plain.encode(texts)
    words = sum(len(text.split()) for text in texts)
    tokens = sum(map(len, rows))
    unknown = sum(int((row == tokenizer.unk_token_id).sum()) for row in rows)
    return {"tokens": plain.size, "pieces_per_word": tokens / words, "unknown": unknown / max(tokens, 1)}


def _token_texts(tokenizer: Any) -> dict[str, str]:
    """Return the text that each token stands for, with a space before it if it begins a word."""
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


def _longest_matches(text: str, by_text: dict[str, int]) -> list[int]:
    """Cut the inside of a word into the longest known tokens, from the left.

    WordPiece knows punctuation only as words of its own, so a character is also looked up as one.
    """
    tokens = []
    while text:
        length = next((n for n in range(len(text), 0, -1) if text[:n] in by_text), 1)
        tokens.append(by_text.get(text[:length], by_text.get(f" {text[0]}")))
        text = text[length:]
    return [token for token in tokens if token is not None]


def _template(general: Any, *texts: str) -> list[str]:
    """Return where the general tokenizer puts special tokens around one text or two, as a `TemplateProcessing`."""
    encoding = general.backend_tokenizer.encode(*texts)
    parts: list[str] = []
    for token, text_number, segment in zip(encoding.tokens, encoding.sequence_ids, encoding.type_ids, strict=True):
        if text_number is None:
            parts.append(f"{token}:{segment}")
            continue
        placeholder = f"${'AB'[text_number]}:{segment}"
        if placeholder not in parts:
            parts.append(placeholder)
    return parts


def _wrap(backend: tokenizers.Tokenizer, general: Any) -> Any:
    """Put a tokenizer in the transformers class that takes it as it is. A model's own class would rebuild it."""
    roles = {role: token for role in _ROLES if (token := getattr(general, role))}
    others = [token for token in general.all_special_tokens if token not in roles.values()]
    kept = {name: getattr(general, name) for name in ("model_input_names", "model_max_length", "padding_side")}
    return transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=others, **roles, **kept)


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return isinstance(backend.decoder, decoders.ByteLevel)
