"""The words of a text as keyword search and topic models count them."""

import unicodedata

import bm25s.stopwords
import regex
import Stemmer

from raytrain.config.validation import suggest
from raytrain.errors import InputError

# Scripts that have no spaces are read a character at a time.
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]++"
_PARTS = regex.compile(rf"(?V1){_WORD}")
_CODES = regex.compile(r"\w++(?:[-./:]\w++)*+")


def check_language(language: str) -> str:
    """Validate the name of a language that has a stemmer, or `none`."""
    known = [*Stemmer.algorithms(), "none"]
    if language.lower() not in known:
        raise InputError(f"There is no stemmer for {language!r}.{suggest(language, known)} To use none, say none.")
    return language.lower()


class Keywords:
    """Cuts a text into lower-case words without the commonest ones of its language. Use one in each thread."""

    def __init__(self, language: str) -> None:
        self._stemmer = None if check_language(language) == "none" else Stemmer.Stemmer(language.lower())
        name = "EN_PLUS" if language.lower() == "english" else language.upper()
        self._stop_words = frozenset(getattr(bm25s.stopwords, f"STOPWORDS_{name}", ()))

    def words(self, text: str) -> list[str]:
        return [word for word in _PARTS.findall(_folded(text)) if word not in self._stop_words]

    def stems(self, words: list[str]) -> list[str]:
        return list(self._stemmer.stemWords(words)) if self._stemmer else words

    def stems_with_spans(self, text: str) -> tuple[list[str], list[tuple[int, int]]]:
        """Return the stem of each word that counts, and where that word is in the text."""
        parts = list(_PARTS.finditer(text))
        is_shouted = len(parts) > 1 and text.isupper()
        matches = [match for match in parts if self._counts(match, is_shouted)]
        return self.stems([_folded(match[0]) for match in matches]), [match.span() for match in matches]

    def terms(self, text: str) -> list[str]:
        """Return the stems, and then whole each code that has a digit, such as 1:19-cv-0042 or E11.9."""
        codes = (code for code in _CODES.findall(_folded(text)) if not code.isalnum() and any(map(str.isdigit, code)))
        return [*self.stems_with_spans(text)[0], *codes]

    def _counts(self, word: "regex.Match[str]", is_shouted: bool) -> bool:
        """A stop word counts if it may be a name: a lone letter, as in vitamin D, or capitals, as in ALL."""
        if _folded(word[0]) not in self._stop_words:
            return True
        if len(word[0]) == 1:
            return word.string[word.start() - 1 : word.start()] not in ("'", "\u2019")
        return word[0].isupper() and not is_shouted


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
