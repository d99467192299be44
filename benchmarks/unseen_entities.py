"""The files of jobs/health-graph-vectors.yaml: dev has facts among known entities, and test those of unseen ones."""

import random
import shutil
from pathlib import Path

import typer


def main(umls: Path, output: Path, unseen: int = 12) -> None:
    """UMLS is KG-BERT's folder data/umls. Every fact about an unseen entity is taken out of train."""
    train, test = (
        [line.split("\t") for line in (umls / f"{name}.tsv").read_text().splitlines()] for name in ("train", "test")
    )
    hidden = set(random.Random(0).sample(sorted({head for head, _, _ in train}), unseen))
    known = [triple for triple in train if not hidden & {triple[0], triple[2]}]
    relations = {relation for _, relation, _ in known}
    splits = {
        "train": known,
        "dev": [triple for triple in test if not hidden & {triple[0], triple[2]}],
        "test": [triple for triple in train + test if hidden & {triple[0], triple[2]}],
    }
    output.mkdir(parents=True, exist_ok=True)
    for name, triples in splits.items():
        (output / f"{name}.tsv").write_text("".join("\t".join(each) + "\n" for each in triples if each[1] in relations))
    shutil.copyfile(umls / "entity2textlong.txt", output / "descriptions.txt")


if __name__ == "__main__":
    typer.run(main)
