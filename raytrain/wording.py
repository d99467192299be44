"""Numbers, counts and durations as the terminal, the logs and the console write them."""

import math


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "NaN"
    return f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}"


def duration(seconds: float) -> str:
    minutes = seconds / 60
    hours = seconds / 3600
    if hours >= 48:
        return f"{hours // 24:.0f} d {hours % 24 // 1:.0f} h"
    if hours >= 1:
        return f"{hours // 1:.0f} h {minutes % 60 // 1:02.0f} min"
    return f"{minutes // 1:.0f} min {seconds % 60 // 1:02.0f} s" if minutes >= 1 else f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 step" and "2 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def ago(moment: float, now: float) -> str:
    """Return how long ago something was, or "" if its time is not known."""
    return f"{duration(max(now - moment, 0))} ago" if moment else ""


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
