"""What makes two jobs the same run. A run folder is resumed only by the job that began it."""

from typing import TYPE_CHECKING, Any

from raytrain.config.data import RULES
from raytrain.config.first_keys import stable_dump
from raytrain.config.job import CHORES, Job
from raytrain.config.loading import dump_job, parse_job
from raytrain.errors import InputError
from raytrain.runs import manifest
from raytrain.runs.layout import INPUTS, JOB, RESULT, STAGES, STATUS, SWEEP
from raytrain.storage import Location, locate
from raytrain.storage.location import digest

if TYPE_CHECKING:
    from raytrain.pipeline.plan import Plan

FORMAT_VERSION = 1
DEFAULTS = "defaults"
"""The entry of a run's inputs that lists the keys which its job left open."""
COMMITS = "commits"
"""The entry that has the commit of each model from the hub, by its name in the job."""
_NOTES = (DEFAULTS, COMMITS)
"""Entries of the inputs that say how a run came about, and not what it is."""

# How a step is computed, not what it computes. Under `train.exact` these count too, since they change the rounding.
_MEANS = [f"train.{key}" for key in ("zero", "offload", "activation_checkpointing", "compile", "precision", "exchange")]
# These say where something is. What is there is compared instead.
_BY_CONTENT: tuple[str, ...] = ("distill.teacher", "distill.unlabeled", "distill.reading", "export.model")
_BY_CONTENT += ("merge.models", "merge.statistics", "merge.dev")


def inputs_of(plan: "Plan", weights: str | None, teacher: str | None) -> dict[str, Any]:
    """Hashes of the content that a job points at, so that moving a file does not make it another run."""
    splits = plan.data.summary.splits
    return {
        "format_version": FORMAT_VERSION,
        "data": {name: split.content for name, split in splits.items()},
        "records": {name: split.records for name, split in splits.items()},
        "labels": sorted(plan.data.summary.label_counts),
        "terms": plan.data.summary.terms,
        "weights": weights,
        "teacher": teacher,
        "architecture": plan.model_spec.config.model_type,
        "parameters": plan.model_spec.parameters,
        DEFAULTS: plan.left_open,
    }


def inputs_of_text(texts: str, weights: str | None) -> dict[str, Any]:
    """Of a vocabulary stage or a corpus stage."""
    return {"format_version": FORMAT_VERSION, "texts": texts, "weights": weights}


def refuse_another_job(run: Location, job: Job, inputs: dict[str, Any]) -> None:
    if (run / STAGES).is_file():
        raise InputError(f"{run} holds a job with stages. Give this one another name (name=...).")
    refuse_a_sweep(run)
    if (stored := stored_run(run)) is None:
        return
    before, stored_inputs = stored
    # A run that ran out of memory has no other way on.
    failed = ((run / STATUS).read_json() or {}).get("state") == "failed"
    free = ("train.micro_batch",) if failed and not job.train.exact else ()
    differences = _changed_keys(before, job, free) + _changed_inputs(stored_inputs, inputs, before, job)
    if differences:
        rename = "this stage another name" if job.stage else "this job another name (name=...)"
        raise InputError(
            f"{run} holds a different run:\n  "
            + "\n  ".join(differences)
            + f"\nUndo the change to resume it, give {rename}, or delete that folder."
        )


def stored_run(run: Location) -> tuple[Job, dict[str, Any]] | None:
    """The job and the inputs of the run in this folder, if it has anything that is worth keeping."""
    job, inputs = (run / JOB).read(), (run / INPUTS).read_json()
    if job is None or inputs is None or not _is_worth_keeping(run):
        return None
    return parse_job(job.decode(errors="replace"), str(run / JOB)), inputs


def _is_worth_keeping(run: Location) -> bool:
    status = (run / STATUS).read_json() or {}
    under_way = bool(status.get("step")) and status.get("state") != "failed"
    return under_way or (run / RESULT).is_file() or any(manifest.list_checkpoints(run / "checkpoints").values())


def commits_in(run: Location) -> dict[str, str]:
    """Of the hub's models that the run in this folder began with."""
    commits = ((run / INPUTS).read_json() or {}).get(COMMITS)
    return dict(commits) if commits and _is_worth_keeping(run) else {}


def commits_for(job: Job, run: Location | None = None) -> dict[str, str]:
    """Those of its own run, which may be elsewhere than usual, or else those of the job's other stages."""
    whole = locate(job.storage) / job.name
    commits: dict[str, str] = {}
    for stage in ((whole / STAGES).read_json() or {}).get("stages", ()) if job.stage else ():
        commits |= commits_in(whole / stage)
    return commits | commits_in(run or locate(job.storage) / job.path)


def has_the_first_rules(run: Location) -> bool:
    """Whether the run in this folder is worth keeping, and reads its data as the first release did."""
    try:
        stored = stored_run(run)
    except InputError:  # its job.yaml is damaged, which is dealt with when it is run
        return False
    return stored is not None and "data" in stored[1] and "merged" not in stored[1] and stored[0].data.rules != RULES


def rules_for(job: Job, run: Location | None = None) -> int:
    """All the stages of a job follow the same rules, or a student's labels might not be its teacher's."""
    whole = locate(job.storage) / job.name
    stages = ((whole / STAGES).read_json() or {}).get("stages", ()) if job.stage else ()
    runs = [run or locate(job.storage) / job.path, *(whole / stage for stage in stages)]
    return job.data.rules or (1 if any(map(has_the_first_rules, runs)) else RULES)


def refuse_a_sweep(run: Location) -> None:
    if (run / SWEEP).is_file():
        raise InputError(f"{run} holds a sweep. Give this job another name (name=...).")


def remember(run: Location, job: Job, inputs: dict[str, Any]) -> None:
    (run / JOB).write(dump_job(job).encode())
    (run / INPUTS).write_json(inputs)


def fingerprint(job: Job, inputs: dict[str, Any]) -> str:
    """The same for two jobs that would make the same model, wherever their files are."""
    return digest([_deciding_keys(job), _without_notes(inputs)])


def _without_notes(inputs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key not in _NOTES}


def _deciding_keys(job: Job) -> dict[str, Any]:
    """A key that is newer than the first release is among them only when it is not at its default."""
    tree = stable_dump(job)
    parts = ("options", "config", "train", "lora", "distill") if job.trains else ("options", *CHORES)
    flat = {f"{part}.{key}": value for part in parts for key, value in (tree[part] or {}).items()}
    flat = {key: value for key, value in flat.items() if key not in _BY_CONTENT}
    flat |= {"task": job.task.lower(), "weights": job.weights, "init": job.init, "layers": tree["layers"]}
    flat |= {f"data.mix.{name}.weight": each.weight for name, each in job.data.mix.items()}
    if job.vocabulary or job.corpus:
        return flat
    if job.data.rules == RULES and not job.merge:
        flat["data.rules"] = RULES
    return flat | {"data.max_length": job.data.max_length, "train.metric": job.train.metric}


def _changed_keys(before: Job, now: Job, free: tuple[str, ...]) -> list[str]:
    def settings(job: Job) -> dict[str, Any]:
        flat = _deciding_keys(job)
        if job.train.exact and before.train.exact:
            return flat | {"cluster.threads": job.cluster.threads or 1}
        if free and job.train.phases:
            flat["train.phases"] = [phase | {"micro_batch": None} for phase in flat["train.phases"]]
        return {key: value for key, value in flat.items() if key not in (*_MEANS, *free)}

    old, new = settings(before), settings(now)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}" for key in changed]


def _changed_inputs(old: dict[str, Any], new: dict[str, Any], before: Job, now: Job) -> list[str]:
    if "texts" in old | new:
        return [] if _without_notes(old) == _without_notes(new) else ["its texts or its model have changed"]
    differences = ["data.terms has changed"] * (old.get("terms") != new.get("terms"))
    if before.distill and now.distill and old["teacher"] != new["teacher"]:
        differences.append(f"the teacher {now.distill.teacher} is not the model that taught it")
    if old.get("merged") != new.get("merged"):
        differences.append("the models to merge, or the files for them, are not the same")
    elif any(old[key] != new[key] for key in ("weights", "architecture", "parameters")):
        how = f"was {before.model} and is now {now.model}" if before.model != now.model else f"{now.model} has changed"
        if before.model == now.model and now.model in new.get(COMMITS, {}) and COMMITS not in old:
            how += f" (name the commit that the run began with, as {now.model}@COMMIT)"
        differences.append(f"model {how}")
    elif before.data.max_length == now.data.max_length:  # or the data differs for a reason already given
        for name in old["data"] | new["data"]:
            if old["data"].get(name) != new["data"].get(name):
                was, is_now = (inputs["records"].get(name, 0) for inputs in (old, new))
                how = f"{was:,} records then, {is_now:,} now" if was != is_now else "other texts, labels or tokens"
                differences.append(f"the {name} data has changed ({how})")
        if old["labels"] != new["labels"] and not differences:
            differences.append("the labels have other names")
    return differences


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
