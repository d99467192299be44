"""What the commands print when they are done."""

import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from rich.text import Text

from raytrain.cli.terminal import console, plain, print_line, table, warning
from raytrain.wording import ago, counted, duration, gigabytes, number

if TYPE_CHECKING:
    from raytrain.commands.check import Check
    from raytrain.commands.drill import Drill
    from raytrain.commands.index import Index
    from raytrain.inference.model import Evaluation
    from raytrain.runs.result import Result
    from raytrain.runs.status import Status

_FAULTS = {
    "kill": "nodes killed",
    "freeze": "workers frozen",
    "hang": "workers hung",
    "slow": "workers slowed",
    "corrupt": "workers corrupted",
}
_LENGTH_ROWS = {"tokens": "total", "median length": "median", "95th percentile": "p95", "longest": "longest"}
_LABELS_SHOWN = 20


def show_result(result: "Result") -> None:
    """Print the result of a run or of each of its stages. Only the last stage has its labels listed."""
    stages = list(result.stages.values()) or [result]
    for stage in stages:
        _show_stage(stage)
    if result.per_label:
        split = list(result.per_label)[-1]
        _show_per_label(result.per_label[split], f"Label, on {split}", "result.json")
    for stage in stages:
        if stage.comparison:
            _show_comparison(stage)
        if stage.sources:
            metric = stage.sources[0]["metric"]
            names = (row["model"] + (f" ({row['metric']})" if row["metric"] != metric else "") for row in stage.sources)
            rows = (
                [name, number(row["before"]), number(row["after"])]
                for name, row in zip(names, stage.sources, strict=True)
            )
            _table([f"{stage.name}: {metric} on the dev data of", "before", "after"], rows)
        if stage.vocabulary:
            _show_vocabulary(stage)
        if stage.corpus:
            _show_corpus(stage)
        if stage.report:
            rows = ([str(key), _reported(value)] for key, value in stage.report.items())
            _table([stage.name, ""], rows)
    print_line(f"{result.output.rpartition('/')[2].capitalize()}: {result.output}")
    curves = result.folder.rpartition("/")[0] if result.stages else f"{result.folder}/tensorboard"
    if any(stage.steps for stage in stages):
        print_line(f"Curves: tensorboard --logdir {curves}")


def _reported(value: object) -> str:
    if type(value) is int:
        return f"{value:,}"
    return number(value) if isinstance(value, float) else str(value)


def _show_vocabulary(result: "Result") -> None:
    found = result.vocabulary
    rows = (
        [name, f"{each['tokens']:,}", f"{each['pieces_per_word']:.3f}", f"{each['unknown']:.3%}"]
        for name, each in found.items()
        if name in ("general", "new")
    )
    text = "held-out" if found["held_out"] else "training"
    _table([f"{result.name}, on {text} text", "tokens", "pieces per word", "unknown"], rows)
    print_line(f"{found['overlap']:.1%} of the new vocabulary is also in the general one.")


def _show_corpus(result: "Result") -> None:
    counts = result.corpus["documents"].items()
    _table([result.name, "documents"], ([name.replace("_", " "), f"{count:,}"] for name, count in counts))
    if topics := result.corpus["topics"]:
        rows = ([" ".join(each["words"]), f"{each['share']:.0%}", "kept" if each["kept"] else ""] for each in topics)
        _table(["Topic", "share", ""], rows)


def _show_comparison(result: "Result") -> None:
    first = next(iter(result.comparison.values()))
    rows = (
        [
            role,
            number(row["score"]),
            f"{row['megabytes']:,.1f}",
            f"{row['latency_ms']:,.2f}",
            f"{row['per_second']:,.0f}",
            f"{row['per_second'] / first['per_second']:,.1f}x",
        ]
        for role, row in result.comparison.items()
    )
    _table([result.name, f"{first['split']} {first['metric']}", "MB", "ms for one text", "texts/s", "speed"], rows)


def _show_stage(result: "Result") -> None:
    facts = []
    if result.steps:
        facts.append(counted(result.steps, "step") + (" (stopped early)" if result.stopped_early else ""))
    else:
        outputs = {
            "merged": result.sources,
            "exported": result.comparison,
            "learnt": result.vocabulary,
            "cleaned": result.corpus,
        }
        facts += [verb for verb, output in outputs.items() if output] or [result.summary or "done"]
    if result.best_step != result.steps:
        facts.append(f"the best model is from step {result.best_step:,}")
    if result.steps_skipped:
        facts.append(f"{result.steps_skipped:,} skipped as not finite")
    if result.preemptions or result.steps_redone:
        facts += [counted(result.preemptions, "preemption"), f"{counted(result.steps_redone, 'step')} redone"]
    print_line(f"\n{result.name} finished: {', '.join(facts)}", "bold")
    if result.metrics:
        _show_metrics(result.metrics, result.scoring)


def show_evaluation(evaluation: "Evaluation") -> None:
    _show_metrics({counted(evaluation.examples, "record"): evaluation.metrics}, evaluation.scoring)
    if evaluation.per_label:
        _show_per_label(evaluation.per_label, "Label", "the output of --json")
    _warn(evaluation.warnings)


def show_index(index: "Index") -> None:
    _warn(index.warnings)
    print_line(f"Indexed {counted(index.passages, 'passage')} of {counted(index.documents, 'document')}.", "bold")
    print_line(f"Model: {index.folder}")


def show_check(check: "Check") -> None:
    """Print what `check` found. Data and warnings that were shown for an earlier stage are not shown again."""
    shown: list[Check] = []
    for stage in list(check.stages.values()) or [check]:
        data = (stage.examples, stage.label_counts)
        if stage.lengths and all(data != (other.examples, other.label_counts) for other in shown):
            _show_data(stage)
            _show_example(stage)
        _warn(text for text in stage.warnings if all(text not in other.warnings for other in shown))
        _show_readiness(stage)
        shown.append(stage)


def _show_data(check: "Check") -> None:
    splits = list(check.lengths)
    rows: dict[str, Mapping[str, int]] = {"records": check.examples}
    for name, key in _LENGTH_ROWS.items():
        rows[name] = {split: check.lengths[split][key] for split in splits}
    rows[f"cut to {check.max_length}"] = check.truncated
    if any(check.windowed.values()):
        rows["in several examples"] = check.windowed
    if check.overlap:
        rows["also in train"] = check.overlap
    _table(["", *splits], ([name, *(f"{row[s]:,}" if s in row else "" for s in splits)] for name, row in rows.items()))
    if check.labels:
        labels = check.labels
        if len(labels) > _LABELS_SHOWN:
            labels = sorted(labels, key=lambda label: check.label_counts["train"].get(label, 0))[:_LABELS_SHOWN]
        heading = "Label" if labels == check.labels else f"The rarest of {len(check.labels):,} labels"
        counts = ([label, *(f"{check.label_counts[split].get(label, 0):,}" for split in splits)] for label in labels)
        _table([heading, *splits], counts)


def _show_example(check: "Check") -> None:
    if check.example:
        print_line("The first example, with what is learnt in ⟦ ⟧:", "bold")
        parts = (plain(f"⟦{text}⟧", "green") if learnt else plain(text) for text, learnt in check.example)
        console().print(Text.assemble(*parts), "\n", soft_wrap=True, sep="")


def _show_memory(check: "Check") -> None:
    for place, parts in check.memory.items():
        if parts:
            largest = sorted(parts.items(), key=lambda part: -part[1])
            details = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in largest if size >= 0.05e9)
            print_line(f"A worker needs about {gigabytes(sum(parts.values()))} on the {place}: {details}.")


def _show_readiness(check: "Check") -> None:
    if not check.steps:
        size = f", on a model of {check.parameters / 1e6:,.1f}M parameters" if check.parameters else ""
        print_line(f"{check.name} is ready: the {check.kind} stage{size}. {check.summary}".rstrip(), "bold")
        return
    if pool := check.pool:
        print_line(
            f"The pool adds {counted(pool['kept'], 'text')}. Left out: {pool['held_out']:,} that are in dev or test, "
            f"and {counted(pool['repeated'], 'repeat')}."
        )
    _show_memory(check)
    if check.gigabits_needed:
        print_line(f"Between nodes, a link under about {float(f'{check.gigabits_needed:.2g}'):,g} Gb/s would slow it.")
    least, most = check.workers
    steps = ", then ".join(
        f"{counted(each['steps'], 'step')} of {each['batch_size']:,} in micro-batches of {each['micro_batch']}"
        + (f" at length {each['max_length']}" if check.phases else "")
        for each in check.phases or [vars(check)]
    )
    workers = f"{least} to {counted(most, 'worker')}" if least < most else counted(most, "worker")
    size = f"{check.parameters / 1e6:,.1f}M parameters"
    print_line(f"{check.name} is ready: {check.task}, {size}, {steps}, on {workers}.", "bold")


def show_status(status: "Status") -> None:
    print_line(f"{status.name}: {status.state}" + (f": {status.message}" if status.message else ""), "bold")
    for name, value in _status_rows(status):
        print_line(f"  {name:<14}{value}")


def _status_rows(status: "Status") -> Iterator[tuple[str, str]]:
    if status.stages:
        yield "stages", ", ".join(f"{name} {state}" for name, state in status.stages.items())
    if status.total_steps:
        yield "step", f"{status.step:,} of {status.total_steps:,} ({status.step / status.total_steps:.0%})"
    elif status.step:
        yield "step", str(status.step)
    if status.step:
        yield "loss", number(status.loss)
    if status.dev:
        yield "dev", ", ".join(f"{name} {number(value)}" for name, value in status.dev.items())
    if status.state == "training" and status.tokens_per_second:
        yield "tokens/s", f"{status.tokens_per_second:,.0f}"
    if status.state == "training" and status.seconds_left:
        yield "time left", duration(status.seconds_left)
    yield "workers", str(status.workers)
    yield "preemptions", f"{status.preemptions:,}"
    yield "steps redone", f"{status.steps_redone:,}"
    if status.goodput is not None:
        yield "goodput", f"{status.goodput:.1%}"
    yield "checkpoint", f"step {status.checkpoint_step:,}" if status.checkpoint_step else "none yet"
    if status.updated:
        yield "updated", ago(status.updated, time.time())


def show_drill(drill: "Drill") -> None:
    runs = (drill.undisturbed, drill.preempted)
    rows = []
    for kind, name in _FAULTS.items():
        if kind in drill.stalls:
            rows.append([name, "0", f"{len(drill.stalls[kind]):,}"])
            rows.append(["  pause after each", "", _pauses([each for each in drill.stalls[kind] if each is not None])])
    rows += [
        ["steps", *(f"{run.steps:,}" for run in runs)],
        ["steps redone", *(f"{run.steps_redone:,}" for run in runs)],
    ]
    for split, scores in drill.preempted.metrics.items():
        name = next(iter(scores))
        rows.append([f"{split} {name}", *(number(run.metrics[split][name]) for run in runs)])
    console().print()
    _table(["", "undisturbed", "preempted"], [*rows, ["weights, SHA-256", *(text[:16] for text in drill.digests)]])
    if drill.same_weights:
        print_line("The two models are the same, byte for byte.", "bold green")
    else:
        print_line("The two models differ.", "bold red")
    print_line(f"Model: {drill.preempted.model}")


def _pauses(seconds: list[float]) -> str:
    if len(seconds) > 4:
        return f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
    return ", ".join(f"{each:.1f} s" for each in seconds) or "none"


def _show_metrics(metrics: Mapping[str, Mapping[str, float | None]], scoring: str | None) -> None:
    names = dict.fromkeys(name for found in metrics.values() for name in found)
    _table(["Metric", *metrics], ([name, *(number(found.get(name)) for found in metrics.values())] for name in names))
    if scoring:
        print_line(f"Scoring: {scoring}.", "dim")


def _show_per_label(per_label: Mapping[str, Mapping[str, float]], heading: str, elsewhere: str) -> None:
    labels = list(per_label)
    if len(labels) > _LABELS_SHOWN:
        labels = sorted(labels, key=lambda label: per_label[label]["f1"])[: _LABELS_SHOWN // 2]
    rates = ("precision", "recall", "f1")
    rows = (
        [label, *(number(per_label[label][r]) for r in rates), f"{per_label[label]['support']:,}"] for label in labels
    )
    _table([heading, *rates, "support"], rows)
    if len(labels) < len(per_label):
        print_line(f"These are the weakest of {len(per_label):,} labels. All are in {elsewhere}.", "dim")


def _table(headings: list[str], rows: Iterable[list[str]]) -> None:
    console().print(table(headings, rows), "")


def _warn(warnings: Iterable[str]) -> None:
    for text in warnings:
        console().print(warning(text), soft_wrap=True)
