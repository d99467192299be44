"""Warnings about what is allowed in a job's data but would make its scores mislead."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

from raytrain.config.job import Job
from raytrain.config.validation import some
from raytrain.data.io.reading import ReadReport
from raytrain.data.labels import LabelNormalizer
from raytrain.data.preparation.encoding import UNKNOWN_IN_TARGET
from raytrain.data.prepared import Summary

_SHARE_WORTH_NOTING = 0.01
_MISSING = re.compile(r"nan|<na>|#?n/a|null|\\N|#(value!|ref!|name\?|div/0!)", re.IGNORECASE)


def reading_warnings(report: ReadReport) -> list[str]:
    """Return warnings about the rows that were left out or repaired while files were read."""
    warnings = []
    if report.bad_count:
        warnings.append(f"Bad rows left out: {report.bad_count:,}{report.listing()}")
    return warnings + report.notes + report.repairs


def differences_in_reading(then: Summary, now: Summary) -> list[str]:
    """Compare the same files as read under the first release's rules (`then`) and under the present ones."""
    if set(then.label_counts) != set(now.label_counts):
        return [f"It takes the labels to be {some(sorted(then.label_counts))}, not {some(sorted(now.label_counts))}."]
    return [] if _contents(then) == _contents(now) else ["It reads or tokenizes some records wrongly."]


def _contents(summary: Summary) -> dict[str, str]:
    return {name: split.content for name, split in summary.splits.items()}


def data_warnings(job: Job, summary: Summary) -> list[str]:
    """Return every warning about a training job's data."""
    warnings = reading_warnings(summary.leftovers)
    train = summary.splits["train"]
    for name, split in summary.splits.items():
        if split.also_in_train:
            warnings.append(
                f"{split.also_in_train:,} of the {split.records:,} {name} texts are also in train, "
                f"which may flatter the {name} scores."
            )
    for name in filter(job.data.is_model_labelled, ("dev", "test")):
        warnings.append(f"The {name} data is model-labelled, so its scores show only how well the two models agree.")
    if job.data.limit and job.data.limit > train.records - summary.pool.get("kept", 0):
        warnings.append(f"data.limit is {job.data.limit:,}, and train has fewer records, so all of them are used.")
    if train.truncated > _SHARE_WORTH_NOTING * train.records:
        warnings.append(
            f"{train.truncated:,} of the {train.records:,} training texts are cut to {job.data.max_length} tokens "
            f"(data.max_length); the longest has {train.lengths['longest']:,}."
        )
    for fault, count in train.cautions.items():
        if fault == UNKNOWN_IN_TARGET or count > _SHARE_WORTH_NOTING * train.records:
            warnings.append(f"{count:,} of the {train.records:,} training records {fault}.")
    if unseen := [label for label, count in summary.label_counts.items() if not count]:
        warnings.append(f"Labels that are in dev or test but not in train, and cannot be learnt: {some(unseen)}.")
    warnings += _label_warnings(summary)
    if len(summary.label_counts) > max(20, train.records / 2):
        warnings.append(
            f"There are {len(summary.label_counts):,} labels for {train.records:,} training records. "
            "Does data.label name the right column?"
        )
    if job.distill and job.distill.unlabeled and not summary.pool["kept"]:
        warnings.append("distill.unlabeled adds nothing: each of its texts is already in train, dev or test.")
    if len(summary.splits) == 1:
        warnings.append("There is no dev or test data, so the model will have no scores. See data.split.")
    return warnings


def _label_warnings(summary: Summary) -> list[str]:
    warnings = []
    labels = list(summary.label_counts)
    if alike := _alike(labels, str.casefold):
        warnings.append(f"Labels that differ only in letter case count as different labels: {some(alike)}.")
    spellings = LabelNormalizer(labels)
    similar = _alike(labels, lambda label: _normalized(spellings.canonical(label)))
    if others := [label for label in similar if label not in alike]:
        warnings.append(f"Labels that may be spellings of one another count as different labels: {some(others)}.")
    if missing := list(filter(_MISSING.fullmatch, labels)):
        warnings.append(f"Labels that may only mark an empty cell count as labels: {some(missing)}.")
    for name, split in summary.splits.items():
        if list(split.labels) == ["-1"] and len(labels) > 1:
            warnings.append(
                f"Every {name} record has the label -1. If that hides the true ones, its scores mean nothing."
            )
    return warnings


def _alike(labels: Iterable[str], key: Callable[[str], str]) -> list[str]:
    """Return the labels that share their key with another."""
    groups = defaultdict(list)
    for label in labels:
        groups[key(label)].append(label)
    return [label for group in groups.values() if len(group) > 1 for label in group]


def _normalized(label: str) -> str:
    """Return a key that is the same for `01`, `1.0` and `true`, or for `credit card` and `Credit_Card.`."""
    label = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
    label = {"true": "1", "false": "0"}.get(label, label)
    if number := re.fullmatch(r"\+?0*(\d{1,18})(\.0*)?", label):
        return number[1]
    return re.sub(r"(?<=\w)[ _-](?=[^\W\d])", "", label)
