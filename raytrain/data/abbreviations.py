"""Abbreviations that a text defines, as in "Wilson disease (WD)", found as Schwartz and Hearst (2003) describe."""

import re

_IN_BRACKETS = re.compile(r"(?<=\s)\(\s*(\w[\w/+.-]{1,9})\s*[);,]")
_LOOK_BACK = 200
_WORD = re.compile(r"\w[\w/+-]*")


def abbreviations_in(text: str) -> dict[str, str]:
    """Return the long form of each short one. The first definition counts."""
    found: dict[str, str] = {}
    for match in _IN_BRACKETS.finditer(text):
        short = match[1]
        if short not in found and any(map(str.isupper, short)):
            clause = re.split(r"[.;:()]\s", text[max(match.start() - _LOOK_BACK, 0) : match.start()])[-1]
            if long := _long_form(short, " ".join(clause.split()[-min(len(short) + 5, 2 * len(short)) :])):
                found[short] = long
    return found


def spelt_out(mention: str, abbreviations: dict[str, str]) -> str:
    """Return a mention with each abbreviation in it written in full, unless the mention has its long form too."""

    def in_full(word: re.Match[str]) -> str:
        long = abbreviations.get(word[0])
        return long if long and long.casefold() not in mention.casefold() else word[0]

    return _WORD.sub(in_full, mention) if abbreviations else mention


def _long_form(short: str, before: str) -> str | None:
    """Match the short form's characters from the right. Its first must begin a word."""
    place = len(before)
    characters = [each.lower() for each in short if each.isalnum()]
    for number, character in reversed(list(enumerate(characters))):
        place -= 1
        while place >= 0 and (before[place].lower() != character or (number == 0 and before[:place][-1:].isalnum())):
            place -= 1
        if place < 0:
            return None
    long = before[before.rfind(" ", 0, place) + 1 :]
    return long if len(long) > len(short) and short not in long.split() else None
