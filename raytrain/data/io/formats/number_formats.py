"""A spreadsheet's numbers and dates, as their cells' format codes show them."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|AM/PM|General|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_BY_LOCALE = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
"""Excel shows these two as each computer's own short date, which the file does not record."""


def plain_number(value: float) -> str:
    """To the 15 digits that a spreadsheet keeps."""
    return str(value) if isinstance(value, int) else format(value, ".15g")


def shown_number(value: float, code: str) -> str:
    """A code with fractions, exponents or conditions gives the plain number."""
    sections = _sections(code)
    place = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = sections[place]
    digits = [index for index, token in enumerate(tokens) if token in ("0", "#", "?")]
    is_conditional = any(token.startswith(("[<", "[>", "[=")) for section in sections for token in section)
    if not digits or is_conditional or {"/", "E", "e"} & set(tokens) or not abs(value) < 1e15:
        return plain_number(value)
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, fraction = [index for index in digits if index < point], [index for index in digits if index > point]
    thousands = tokens[digits[-1] :].count(",")
    amount = abs(Decimal(plain_number(value))).scaleb(2 * tokens.count("%") - 3 * thousands)
    rounded = amount.quantize(Decimal(1).scaleb(-len(fraction)), ROUND_HALF_UP, Context(prec=1000))
    before, _, after = f"{rounded:f}".partition(".")
    before = before.lstrip("0").rjust(sum(tokens[index] == "0" for index in whole), "0")
    after = after.rstrip("0").ljust(sum(tokens[index] == "0" for index in fraction), "0")
    shown = ["" if index in digits or token == "," else _literal(token) for index, token in enumerate(tokens)]
    if whole and "," in tokens[whole[0] : whole[-1]]:
        shown[whole[0]] = f"{int(before):,}" if before else ""
    else:  # digits fill their places from the right, around any dashes, and the first place takes the rest
        for index in reversed(whole[1:]):
            shown[index], before = before[-1:], before[:-1]
        first = whole[0] if whole else point
        shown[first] = before + shown[first]
    if fraction:
        shown[fraction[0]] = after
    return ("-" if value < 0 and place == 0 and rounded else "") + "".join(shown).strip()


def shown_time(value: datetime.date | datetime.time | datetime.timedelta, code: str) -> str:
    """Months and days have their English names."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in code.lower() else "")
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    tokens = _sections(_BY_LOCALE.get(code, code))[0]
    units = {index: token[0].lower() for index, token in enumerate(tokens) if token[0].lower() in "ymdhs"}
    if not units:
        return value.isoformat(" ").removesuffix(" 00:00:00")
    order = list(units.values())
    for place, index in enumerate(units):
        if order[place] == "m" and ("h" in order[max(place - 1, 0) : place] or "s" in order[place + 1 : place + 2]):
            units[index] = "minute"
    is_twelve_hour = "AM/PM" in map(str.upper, tokens)
    shown = []
    for index, token in enumerate(tokens):
        if token.upper() == "AM/PM":
            shown.append("AM" if value.hour < 12 else "PM")
        else:
            shown.append(_part(value, units[index], len(token), is_twelve_hour) if index in units else _literal(token))
    return "".join(shown).strip()


def _part(value: datetime.datetime, unit: str, width: int, is_twelve_hour: bool) -> str:
    if unit == "y":
        return f"{value.year:04}"[-2 if width < 3 else 0 :]
    if unit in ("m", "d") and width > 2:
        name = _MONTHS.split()[value.month - 1] if unit == "m" else _DAYS.split()[value.weekday()]
        return name[:3] if width == 3 else name
    hour = (value.hour - 1) % 12 + 1 if is_twelve_hour else value.hour
    number = {"m": value.month, "d": value.day, "h": hour, "minute": value.minute, "s": value.second}[unit]
    return f"{number:0{min(width, 2)}}"


def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, then perhaps for negative ones and for zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # colours and padding
        return ""
    return token[1:] if token.startswith("\\") else token.strip('"')
