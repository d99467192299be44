"""A spreadsheet's numbers and dates, as their cells' format codes show them."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|AM/PM|General|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_BY_LOCALE = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
"""Excel shows these two as each computer's own short date, which the file does not record."""


def format_general(value: float) -> str:
    """Return a number to the 15 digits that a spreadsheet keeps."""
    return str(value) if isinstance(value, int) else format(value, ".15g")


def format_number(value: float, code: str) -> str:
    """Return a number as its format code shows it. A code with fractions, exponents or conditions is ignored."""
    sections = _sections(code)
    section_index = 0
    if value < 0 and len(sections) > 1:
        section_index = 1
    elif value == 0 and len(sections) > 2:
        section_index = 2
    tokens = sections[section_index]
    digits = [index for index, token in enumerate(tokens) if token in ("0", "#", "?")]
    is_conditional = any(token.startswith(("[<", "[>", "[=")) for section in sections for token in section)
    if not digits or is_conditional or {"/", "E", "e"} & set(tokens) or not abs(value) < 1e15:
        return format_general(value)
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole = [index for index in digits if index < point]
    fraction = [index for index in digits if index > point]
    thousands = tokens[digits[-1] :].count(",")
    amount = abs(Decimal(format_general(value))).scaleb(2 * tokens.count("%") - 3 * thousands)
    rounded = amount.quantize(Decimal(1).scaleb(-len(fraction)), ROUND_HALF_UP, Context(prec=1000))
    before, _, after = f"{rounded:f}".partition(".")
    before = before.lstrip("0").rjust(sum(tokens[index] == "0" for index in whole), "0")
    after = after.rstrip("0").ljust(sum(tokens[index] == "0" for index in fraction), "0")
    shown = ["" if index in digits or token == "," else _literal(token) for index, token in enumerate(tokens)]
    if whole and "," in tokens[whole[0] : whole[-1]]:
        shown[whole[0]] = f"{int(before):,}" if before else ""
    else:  # digits fill their places from the right, around any dashes, and the first place takes the rest
        for index in reversed(whole[1:]):
            shown[index] = before[-1:]
            before = before[:-1]
        first = whole[0] if whole else point
        shown[first] = before + shown[first]
    if fraction:
        shown[fraction[0]] = after
    sign = "-" if value < 0 and section_index == 0 and rounded else ""
    return sign + "".join(shown).strip()


def format_time(value: datetime.date | datetime.time | datetime.timedelta, code: str) -> str:
    """Return a date, a time or a duration as its format code shows it. Months and days have English names."""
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
        follows_hours = place > 0 and order[place - 1] == "h"
        precedes_seconds = place + 1 < len(order) and order[place + 1] == "s"
        if order[place] == "m" and (follows_hours or precedes_seconds):
            units[index] = "minute"
    is_twelve_hour = "AM/PM" in map(str.upper, tokens)
    shown = []
    for index, token in enumerate(tokens):
        if token.upper() == "AM/PM":
            shown.append("AM" if value.hour < 12 else "PM")
        elif index in units:
            shown.append(_format_time_unit(value, units[index], len(token), is_twelve_hour))
        else:
            shown.append(_literal(token))
    return "".join(shown).strip()


def _format_time_unit(value: datetime.datetime, unit: str, width: int, is_twelve_hour: bool) -> str:
    if unit == "y":
        year = f"{value.year:04}"
        return year[-2:] if width < 3 else year
    if unit in ("m", "d") and width > 2:
        name = _MONTHS.split()[value.month - 1] if unit == "m" else _DAYS.split()[value.weekday()]
        return name[:3] if width == 3 else name
    hour = (value.hour - 1) % 12 + 1 if is_twelve_hour else value.hour
    number = {"m": value.month, "d": value.day, "h": hour, "minute": value.minute, "s": value.second}[unit]
    return f"{number:0{min(width, 2)}}"


def _sections(code: str) -> list[list[str]]:
    """Return the code's tokens for positive numbers and then, if it has them, those for negative ones and for zero."""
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
