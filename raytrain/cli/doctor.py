"""What `raytrain doctor` prints."""

import textwrap

from rich.text import Text

from raytrain.cli.terminal import console, plain, print_line
from raytrain.commands.diagnosis import Finding
from raytrain.commands.doctor import Diagnosis
from raytrain.wording import counted

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}
_NODES_NAMED = 8
_WIDEST = 110


def show_finding(finding: Finding) -> None:
    names = ", ".join(finding.nodes[:_NODES_NAMED])
    if len(finding.nodes) > _NODES_NAMED:
        names += f" and {len(finding.nodes) - _NODES_NAMED} more"
    opening = Text.assemble((f"{finding.verdict:9}", _STYLES[finding.verdict]), f"{finding.check:10}")
    _print_beside(opening, f"On {names}: {finding.message}" if names else finding.message)
    if finding.cure:
        _print_beside(Text(" " * len(opening)), f"To do: {finding.cure}", "cyan")


def _print_beside(opening: Text, text: str, style: str = "") -> None:
    output = console()
    width = max(min(output.width, _WIDEST) - len(opening), 20)
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        output.print(opening + plain(line, style), soft_wrap=True)
        opening = Text(" " * len(opening))


def show_conclusion(diagnosis: Diagnosis) -> None:
    verdicts = [finding.verdict for finding in diagnosis.findings]
    if not diagnosis.passed:
        print_line(f"\n{counted(verdicts.count('failed'), 'fault')} to mend before you run a job here.", "bold red")
    elif "skipped" in verdicts:
        print_line("\nNothing failed, but not everything could be checked.", "yellow")
    elif "warning" in verdicts:
        print_line(f"\nNothing failed, with {counted(verdicts.count('warning'), 'warning')}.", "yellow")
    else:
        print_line("\nEvery check passed.", "green")
