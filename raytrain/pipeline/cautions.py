"""What is allowed in a job's data but would make its scores mislead."""

from collections import defaultdict

from raytrain.config.job import Job
from raytrain.config.validation import some
from raytrain.data.prepared import Summary
from raytrain.data.reading import Leftovers

_SHARE_WORTH_NOTING = 0.01


def about_leftovers(leftovers: Leftovers) -> list[str]:
    bad = [f"Bad rows left out: {leftovers.bad_count:,}{leftovers.listing()}"] * bool(leftovers.bad_count)
    return bad + leftovers.notes + leftovers.repairs


def differences_in_reading(then: Summary, now: Summary) -> list[str]:
    """Of the same files under the first release's rules and under the present ones."""
    if set(then.label_counts) != set(now.label_counts):
        return [f"It takes the labels to be {some(sorted(then.label_counts))}, not {some(sorted(now.label_counts))}."]
    contents = [{name: split.content for name, split in each.splits.items()} for each in (then, now)]
    return [] if contents[0] == contents[1] else ["It reads or tokenizes some records wrongly."]


def about_data(job: Job, summary: Summary) -> list[str]:
    warnings, train = about_leftovers(summary.leftovers), summary.splits["train"]
    for name, split in summary.splits.items():
        if split.also_in_train:
            warnings.append(
                f"{split.also_in_train:,} of the {split.records:,} {name} texts are also in train, "
                f"which may flatter the {name} scores."
            )
    if train.truncated > _SHARE_WORTH_NOTING * train.records:
        warnings.append(
            f"{train.truncated:,} of the {train.records:,} training texts are cut to {job.data.max_length} tokens "
            f"(data.max_length); the longest has {train.lengths['longest']:,}."
        )
    for caution, count in train.cautions.items():
        if count > _SHARE_WORTH_NOTING * train.records:
            warnings.append(f"{count:,} of the {train.records:,} training records {caution}.")
    if unseen := [label for label, count in summary.label_counts.items() if not count]:
        warnings.append(f"Labels that are in dev or test but not in train, and cannot be learnt: {some(unseen)}.")
    spellings = defaultdict(list)
    for label in summary.label_counts:
        spellings[label.casefold()].append(label)
    if alike := [label for labels in spellings.values() if len(labels) > 1 for label in labels]:
        warnings.append(f"Labels that differ only in letter case count as different labels: {some(alike)}.")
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
