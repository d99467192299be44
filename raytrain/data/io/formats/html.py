"""HTML documents, as the text that a browser shows."""

import codecs
import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.documents import document_rows, read_whole_text
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import BadRow, Column, Row, TaskSchema

MAX_MARKUP_CHARACTERS = 30_000_000
MAX_TAGS = 1_000_000

_ENCODING_DECLARATION = re.compile(r"<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*[\"']?([\w-]+)", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:html|body)\s*>", re.IGNORECASE)
_INVISIBLE_TAGS = ("template", "noscript", "svg")
_BLOCK_TAGS = ("section", "caption", "dl", "dt", "dd", "center", "form", "details", "summary", "hr")


def read_html(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    markup = read_whole_text(source, _encoding(source, reading), MAX_MARKUP_CHARACTERS)
    try:
        text = _visible_text(markup)
    except BadRow as reason:
        yield Row(source.name, problem=str(reason))
    else:
        yield from document_rows(source, text, reading, wanted)


def _encoding(source: Source, reading: ReadOptions) -> str:
    """Return the job's encoding or, if that is UTF-8, the page's own. As in a browser, Latin-1 means cp1252."""
    with source.open("latin-1") as stream:
        head = stream.read(4096)
    declared = _ENCODING_DECLARATION.search(head)
    if reading.encoding != "utf-8" or not declared or head.startswith(codecs.BOM_UTF8.decode("latin-1")):
        return reading.encoding
    try:
        "".encode(declared[1])
        name = codecs.lookup(declared[1]).name
    except LookupError:
        return reading.encoding
    return {"iso8859-1": "cp1252", "ascii": "cp1252", "utf-16": "utf-8"}.get(name, name)


def _visible_text(markup: str) -> str:
    from inscriptis.css_profiles import STRICT_CSS_PROFILE
    from inscriptis.html_engine import Inscriptis
    from inscriptis.html_properties import Display
    from inscriptis.model.config import ParserConfig
    from inscriptis.model.html_element import HtmlElement
    from lxml import etree

    if markup.count("<") > MAX_TAGS:
        raise BadRow(f"the page has over {MAX_TAGS:,} tags, which is the limit")
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    markup = _END_TAG.sub("", markup)  # a browser shows what follows these tags, and the parser would drop it
    tree = etree.fromstring(markup.encode(), parser) if markup.strip() else None
    if tree is None:
        return ""
    too_deep = BadRow("the page's tags are nested too deeply to be read")
    if parser.error_log.filter_from_fatals():  # the parser would drop the rest of the page
        raise too_deep
    css = STRICT_CSS_PROFILE | {name: HtmlElement(display=Display.block) for name in _BLOCK_TAGS}
    for element in list(tree.iter(etree.Element)):
        style = element.attrib.get("style", "").replace(" ", "").lower()
        if element.tag in _INVISIBLE_TAGS or "hidden" in element.attrib or "display:none" in style:
            element.clear(keep_tail=True)
        element.attrib.clear()  # margins would come out as any number of spaces
        if element.tag in ("td", "th"):
            space = etree.Element("span")
            space.text = " "
            element.addprevious(space)
        if element.tag in ("table", "tr"):  # laid out side by side, cells would mingle their lines
            element.tag = "div"
        elif element.tag not in css and element.tag != "br":
            element.tag = "span"
    etree.strip_tags(tree, "span")  # old pages never close their inline tags, and so nest without end
    # That leaves a text in many fragments, which lxml joins in quadratic time. Parsing it again joins them at once.
    tree = etree.fromstring(etree.tostring(tree, method="html", encoding="utf-8"), parser)
    try:
        return str(Inscriptis(tree, ParserConfig(css=css)).get_text())
    except RecursionError:
        raise too_deep from None


HTML = Format("html", read_html, suffixes=(".html", ".htm", ".xhtml"))
