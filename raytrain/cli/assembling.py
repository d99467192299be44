"""The commands that make a model folder out of trained models. Each imports what it needs when it is called."""

from typing import Annotated

import typer

from raytrain.cli.arguments import ModelName, ReadingKeys, Shots, ShotsFrom, UseKeys

app = typer.Typer()

NewFolder = Annotated[str, typer.Option("--output", "-o", help="A new folder.", show_default=False)]


@app.command()
def index(
    papers: Annotated[str, typer.Argument(metavar="PAPERS", help="A folder, glob or file of texts.")],
    retriever: Annotated[str, typer.Option(help="A model for retrieval.", show_default=False)],
    output: NewFolder,
    overrides: ReadingKeys = None,
    reader: Annotated[str | None, typer.Option(help="A model for question answering.")] = None,
    reranker: Annotated[str | None, typer.Option(help="A cross-encoder, which scores a query with a passage.")] = None,
    keep: Annotated[list[str] | None, typer.Option(help="A column to filter by. It may be repeated.")] = None,
) -> None:
    """Make a model that finds passages in papers or, with a reader, answers questions from them."""
    from raytrain.cli import tables
    from raytrain.cli.terminal import print_line
    from raytrain.commands.index import make_index

    tables.show_index(make_index(papers, retriever, reader, output, overrides or (), print_line, reranker, keep or ()))


@app.command()
def link(
    recognizer: Annotated[str, typer.Argument(metavar="ENTITIES", help="A model that finds entities.")],
    linker: Annotated[str, typer.Argument(metavar="LINKER", help="A model for linking.")],
    output: NewFolder,
) -> None:
    """Make one model that finds a text's entities and gives each its concept."""
    from raytrain.cli.terminal import print_line
    from raytrain.commands.link import join_models

    print_line(f"The model is in {join_models(recognizer, linker, output)}")


@app.command()
def prompt(
    model: ModelName, output: NewFolder, overrides: UseKeys = None, shots: Shots = 0, shots_from: ShotsFrom = None
) -> None:
    """Save a model with a task, a template and shots, so that it can be served with them."""
    from raytrain.cli.terminal import print_line
    from raytrain.commands.prompt import save_prompt

    print_line(f"The model is in {save_prompt(model, output, overrides or (), shots, shots_from)}")
