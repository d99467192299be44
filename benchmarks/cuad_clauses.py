"""Derive a 12-way clause classification set from CUAD's master_clauses.csv (The Atticus Project, 2021; CC BY 4.0)."""

import ast
import csv
import json
import random
from collections import defaultdict
from pathlib import Path

import typer

CATEGORIES = (
    *("Anti-Assignment", "Audit Rights", "Cap on Liability", "Expiration Date", "Governing Law", "Insurance"),
    *("IP Ownership Assignment", "License Grant", "Minimum Commitment", "Post-Termination Services"),
    *("Revenue/Profit Sharing", "Termination for Convenience"),
)
SHARES = {"train": 0.7, "dev": 0.1, "test": 0.2}


def main(master_clauses: Path, folder: Path) -> None:
    """Keep each distinct span of 20 to 600 characters that is in one category alone, and split by contract."""
    labels: dict[str, set[str]] = defaultdict(set)
    contracts: dict[str, str] = {}
    with master_clauses.open(encoding="utf-8-sig", newline="") as stream:
        rows = [{name.lower(): cell for name, cell in row.items()} for row in csv.DictReader(stream)]
    for row in rows:
        for category in CATEGORIES:
            for span in ast.literal_eval(row[category.lower()] or "[]"):
                text = " ".join(span.split())
                labels[text].add(category)
                contracts.setdefault(text, row["filename"])
    kept = [text for text in labels if len(labels[text]) == 1 and 20 <= len(text) <= 600 and "<omitted>" not in text]

    names = sorted(set(contracts.values()))
    random.Random(0).shuffle(names)
    folder.mkdir(parents=True, exist_ok=True)
    before = 0.0
    for split, share in SHARES.items():
        chosen = set(names[round(before * len(names)) : round((before := before + share) * len(names))])
        records = [
            {"text": t, "label": min(labels[t]), "contract": contracts[t]} for t in kept if contracts[t] in chosen
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        print(f"{split}: {len(records):,} clauses from {len(chosen)} contracts")


if __name__ == "__main__":
    typer.run(main)
