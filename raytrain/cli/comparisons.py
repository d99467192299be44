"""What `raytrain compare` prints."""

from raytrain.cli.terminal import console, mean_and_spread, print_line, table
from raytrain.report.comparison import Cell, Comparison
from raytrain.wording import counted


def show_comparison(comparison: Comparison) -> None:
    cells = {(cell.row, cell.column): cell for cell in comparison.cells}
    columns = {cell.column: f"{cell.column}\n{comparison.split} {cell.metric}".strip() for cell in comparison.cells}
    rows = (
        [row, *(_cell(cells[row, column]) if (row, column) in cells else "" for column in columns)]
        for row in dict.fromkeys(cell.row for cell in comparison.cells)
    )
    console().print(table([", ".join(comparison.rows), *columns.values()], rows))
    if any(cell.spread is not None for cell in comparison.cells):
        print_line("± is the standard deviation over seeds.", "dim")
    if any(cell.verdict for cell in comparison.cells):
        print_line("In brackets is the 95% interval of the difference.", "dim")
    for note in comparison.notes:
        print_line(note, "dim")


def _cell(cell: Cell) -> str:
    text = f"{mean_and_spread(cell.mean, cell.spread)} ({counted(cell.seeds, 'seed')})"
    if cell.difference is not None:
        text += f"\n{cell.difference:+.4f} [{cell.low:+.4f}, {cell.high:+.4f}]"
    if cell.verdict:
        text += f"\n{cell.verdict}"
    return text
