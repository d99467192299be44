"""Splitting a forum post at its "TL;DR" into a text and a summary."""

import re

_MARKER = re.compile(r"(?<!\w)(?:tl ?[;:,./\\|'-]{0,2} ?dr|too long[;,:.]? didn['\u2019]?t read)(?!\w)", re.IGNORECASE)
_DECORATION = " \t\r\n*_#>:;,-\u2013\u2014"
_OPENS_A_SENTENCE = re.compile(r"(?:^|[\n.!?)])[ \t*_#>(\[]*\Z")
_ANNOUNCES = re.compile(r"[ \t*_]*[:\-\u2013\u2014]")


def post_and_summary(text: str) -> tuple[str, str] | None:
    """Return the post and the paragraph after its marker, if it has exactly one marker and the summary is shorter.

    A marker in mid-sentence, with no colon or dash after it, is only a mention and does not count.
    """
    markers = [
        found
        for found in _MARKER.finditer(text)
        if _OPENS_A_SENTENCE.search(text, max(found.start() - 20, 0), found.start())
        or _ANNOUNCES.match(text, found.end())
    ]
    if len(markers) != 1:
        return None
    before = text[: markers[0].start()].rstrip(f"{_DECORATION}([")
    after = text[markers[0].end() :].lstrip(f"{_DECORATION})].")
    summary, *rest = re.split(r"\n\s*\n", after, maxsplit=1)
    post = (before or "".join(rest)).strip()
    summary = summary.strip(_DECORATION)
    return (post, summary) if 2 <= len(summary.split()) < len(post.split()) else None
