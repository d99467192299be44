"""An audit from start to end: reading the file, choosing each record's judge, and writing what was asked for."""

import itertools
import os
from collections.abc import Callable, Sequence

from raytrain.auditing import judges
from raytrain.auditing.findings import Audit, Finding, confident_errors, likeliest_wrong_first, summarize
from raytrain.config.overrides import Overrides
from raytrain.config.validation import some
from raytrain.data.io.reading import ReadReport
from raytrain.data.records import Record
from raytrain.data.splits import record_hash
from raytrain.errors import InputError, RaytrainError
from raytrain.inference.files import records_with_cells, split_overrides
from raytrain.inference.output import File, Output
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.seen import is_held_out_file, seen_by
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.storage import locate
from raytrain.tasks.core.capabilities import Auditable
from raytrain.tasks.core.entities import EntityTask
from raytrain.tasks.multi_label import MultiLabel
from raytrain.tasks.spans import Spans

MAX_RECORDS = 100_000

_STRAY_SHARE = 0.05
"""Most test files repeat a few training texts, and those are not worth a cross-validation."""
_FOLDS = 5
_FOLDS_TO_RETRAIN = 3


def audit(
    model: File,
    file: File,
    output: File | None = None,
    overrides: Overrides = (),
    *,
    errors: File | None = None,
    report: File | None = None,
    by: Sequence[str] = (),
    keep: Sequence[str] = (),
    precision: float = 0.95,
    seen: bool | None = None,
    retrain: bool = False,
    folds: int | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> Audit:
    """Question the labels of a file, and the model that they were given to. Only the named files get any text.

    `seen` says whether the model was trained on these records. By default its provenance tells that for each one.
    """
    if not 0 < precision <= 1 or not 2 <= (_FOLDS if folds is None else folds) <= 20:
        raise InputError("The precision is a share above 0 and up to 1, such as 0.95, and the folds are 2 to 20.")
    by, keep = ([names] if isinstance(names, str) else list(names) for names in (by, keep))
    ranked_file, errors_file = _outputs([output, errors], report, file)
    use, reading = split_overrides(overrides)
    saved = SavedModel.find(os.fspath(model), use)
    task = saved.task
    if not isinstance(task, Auditable):
        raise InputError(f"audit is for labels and entities, and {saved.name} is a model for {saved.metadata.task}.")
    read_report = ReadReport()
    rows = records_with_cells(saved, file, reading, [*by, *keep], read_report, labelled=True)
    read = list(itertools.islice(rows, MAX_RECORDS + 1))
    if not 0 < len(read) <= MAX_RECORDS:
        raise InputError(f"An audit takes 1 to {MAX_RECORDS:,} records, and {file} has {'more' if read else 'none'}.")
    records = [record for record, _ in read]
    warnings = saved.warnings + reading_warnings(read_report) + _label_warnings(saved, records)

    is_seen = _seen(saved, records, os.fspath(file), warnings) if seen is None else [seen] * len(records)
    verdicts = _verdicts(saved, records, is_seen, retrain, folds, note)
    findings = [Finding(number + 1, *read[number], verdict) for number, verdict in enumerate(verdicts)]
    summary = summarize(findings, task, by, precision, warnings)

    kind = _task_that_reads_findings(saved)
    for target, chosen in ((ranked_file, likeliest_wrong_first), (errors_file, confident_errors)):
        if target:
            target.write(target.entry(each.record, each.cells, each.row(task, kind)) for each in chosen(findings))
    if errors_file and not summary.scored:
        warnings.append(f"{errors} is empty, since the model has seen every record. Add --retrain to find its errors.")
    if report:
        from raytrain.auditing.page import page_of

        locate(report).write(page_of(summary, findings, task, os.fspath(file)).encode())
    return summary


def _outputs(tables: list[File | None], report: File | None, source: File) -> list[Output | None]:
    """Refuse a bad name before any work is done."""
    outputs = [Output.named(name, None, source, "", "", "") if name else None for name in tables]
    if any(each and each.format == "label-studio" for each in outputs):
        raise InputError("audit writes a record on each line. End the name in .jsonl, .csv, .tsv or .parquet.")
    if report and not os.fspath(report).lower().endswith((".html", ".htm")):
        raise InputError("The report is a page. End its name in .html.")
    if all(outputs) and len({each.path for each in outputs if each}) == 1:
        raise InputError("Give the output and the errors a file each.")
    return outputs


def _label_warnings(model: SavedModel, records: list[Record]) -> list[str]:
    labels = {label for record in records for label in model.task.labels_in(record)}
    if not labels:
        raise InputError("No record has a label. Does data.label name the right column?")
    unknown = sorted(labels - set(model.task.labels))
    return [f"The model does not know {len(unknown):,} of the labels ({some(unknown)})."] if unknown else []


def _seen(model: SavedModel, records: list[Record], file: str, warnings: list[str]) -> list[bool]:
    """Return whether the model was trained on each record. If that cannot be told, it is taken to have been."""
    if not model.provenance():
        warnings.append(f"{model.name} has no record of its training data. If it learnt from this file, add --seen.")
    try:
        seen = seen_by(model)
    except RaytrainError as error:
        if is_held_out_file(model, file):
            return [False] * len(records)
        warnings.append(
            f"Which of these records the model was trained on cannot be told. {str(error).splitlines()[0]} All are "
            "judged as if it was. If it has seen none of them, add --unseen."
        )
        return [True] * len(records)
    is_seen = [record_hash(record) in seen for record in records]
    if 0 < sum(is_seen) <= _STRAY_SHARE * len(records):
        warnings.append(
            f"The model was trained on {sum(is_seen):,} of these texts. They are so few that it judges them too, as "
            "`evaluate` does."
        )
        return [False] * len(records)
    return is_seen


def _verdicts(
    model: SavedModel,
    records: list[Record],
    is_seen: list[bool],
    retrain: bool,
    folds: int | None,
    note: Callable[[str], None],
) -> list[judges.Verdict]:
    """Have the model judge the records that it has not seen, and cross-validate for the others."""
    unseen = [record for record, seen in zip(records, is_seen, strict=True) if not seen]
    of_model = iter(judges.by_model(model, unseen) if unseen else ())
    if not any(is_seen):
        return list(of_model)
    if retrain or isinstance(model.task, EntityTask):
        others = judges.by_retraining(model, records, folds or _FOLDS_TO_RETRAIN, note)
    else:
        note(f"Cross-validating on {len(records):,} records")
        others = judges.by_tf_idf(model, records, folds or _FOLDS)
    return [other if seen else next(of_model) for other, seen in zip(others, is_seen, strict=True)]


def _task_that_reads_findings(model: SavedModel) -> str:
    if isinstance(model.task, EntityTask):
        return "spans" if isinstance(model.task, Spans) else "ner"
    return "multi_label" if isinstance(model.task, MultiLabel) else "classification"
