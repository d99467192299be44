"""PDF documents, as the text that they hold. Nothing is recognised in pictures."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.documents import document_rows
from raytrain.data.io.formats.limits import DOCUMENT_CHARACTERS
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import BadRow, Column, Row, TaskSchema

MAX_BYTES = 200 << 20
MAX_PAGES = 5000
MAX_PAGE_BYTES = 10 << 20

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}

logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings quote the document


def read_pdf(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    if source.path.stat().st_size > MAX_BYTES:
        yield Row(source.name, problem=f"the PDF is over {MAX_BYTES >> 20} MB, which is the limit")
        return
    try:
        pages = _page_texts(source)
    except BadRow as reason:
        yield Row(source.name, problem=str(reason))
        return
    if scanned := [number for number, text in enumerate(pages, 1) if text is None]:
        if not any(text and text.strip() for text in pages):
            yield Row(source.name, problem="the PDF has pictures and no text, as a scan does; run OCR on it first")
            return
        count = f"{len(scanned):,} of its {len(pages):,} pages"
        yield Row(source.name, note=f"{count}, first page {scanned[0]}, have pictures and no text, and need OCR")
    yield from document_rows(source, "\n\n".join(filter(None, pages)).translate(_LIGATURES), reading, wanted)


def _page_texts(source: Source) -> list[str | None]:
    import pypdf

    with source.path.open("rb") as file:
        try:
            document = pypdf.PdfReader(file)
            if document.is_encrypted and not document.decrypt(""):
                raise BadRow("the PDF is encrypted; save a copy that opens without a password")
            if len(document.pages) > MAX_PAGES:
                raise BadRow(f"the PDF has over {MAX_PAGES:,} pages, which is the limit")
            pages = []
            size = 0
            for page in document.pages:
                text = _page_text(page)
                pages.append(text)
                size += len(text or "")
                if size > DOCUMENT_CHARACTERS:
                    raise BadRow(f"the PDF has over {DOCUMENT_CHARACTERS:,} characters, which is the limit")
            return pages
        except BadRow:
            raise
        except pypdf.errors.LimitReachedError:
            raise BadRow("a part of the PDF unpacks to more than can be read") from None
        except Exception:  # noqa: BLE001 (on a damaged file, pypdf lets errors of any type through)
            raise BadRow("the file is damaged, or is not a PDF") from None


def _page_text(page: Any) -> str | None:
    """Return a page's text, or None if something is drawn on the page and none of it is text."""
    contents = page.get_contents()
    size = 0 if contents is None else len(contents.get_data())
    if size > MAX_PAGE_BYTES:
        raise BadRow(f"a page of the PDF unpacks to over {MAX_PAGE_BYTES >> 20} MB, which is the limit")
    text: str = page.extract_text()
    if text.strip():
        return text
    return None if size > 1000 or len(page.images) else ""


PDF = Format("pdf", read_pdf, suffixes=(".pdf",))
