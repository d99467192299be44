"""The files of jobs/finance-domains.yaml: SEC filings and tweets, tagged with the types that both corpora have."""

import json
from pathlib import Path

import typer

TYPES = {"PER": "person", "person": "person", "LOC": "place", "location": "place"}
TYPES |= dict.fromkeys(("ORG", "corporation", "group"), "organisation")
FILES = {
    ("filings", "train"): "FIN5.txt",
    ("filings", "test"): "FIN3.txt",
    ("tweets", "train"): "wnut17train.conll",
    ("tweets", "test"): "emerging.test.annotated",
}


def main(sources: list[Path], output: Path) -> None:
    """SOURCES are the folders that hold the two corpora."""
    output.mkdir(parents=True, exist_ok=True)
    for (domain, split), name in FILES.items():
        (file,) = [file for folder in sources for file in folder.rglob(name)]
        rows = []
        for sentence in "\n".join(map(str.strip, file.read_text().split("\n"))).split("\n\n"):
            lines = [line.split() for line in sentence.split("\n") if line and not line.startswith("-DOCSTART-")]
            tags = [cells[-1][:2] + TYPES[cells[-1][2:]] if cells[-1][2:] in TYPES else "O" for cells in lines]
            if lines:
                rows.append({"tokens": [cells[0] for cells in lines], "tags": tags, "domain": domain})
        (output / f"{domain}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    typer.run(main)
