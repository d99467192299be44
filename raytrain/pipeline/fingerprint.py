"""What makes two jobs the same run. A run folder is resumed only by the job that began it.

Each kind of stage says which of its keys count (`Stage.fingerprint_keys`) and hashes what it reads
(`Stage.materialize`). This module compares those with what a folder has on record.
"""

from typing import Any

from raytrain.config.job import Job
from raytrain.errors import InputError
from raytrain.pipeline.extension import LENGTH_KEYS, Extension
from raytrain.pipeline.stages.base import stage_for
from raytrain.pipeline.stored_run import DEFAULTS, Inputs, read_record
from raytrain.runs import layout
from raytrain.runs.layout import COMMITS, START
from raytrain.storage import Location
from raytrain.storage.location import digest
from raytrain.training.run_spec import RunSpec, total_steps

# How a step is computed, not what it computes. Under `train.exact` these count too, since they change the rounding.
_COMPUTE_KEYS = [
    f"train.{key}" for key in ("zero", "offload", "activation_checkpointing", "compile", "precision", "exchange")
]


def fingerprint(job: Job, inputs: Inputs) -> str:
    """Return a hash that is the same for two jobs that would make the same output, wherever their files are."""
    return digest([stage_for(job).fingerprint_keys(), _contents(inputs)])


def refuse_another_job(run_spec: RunSpec, inputs: Inputs) -> Extension | None:
    """Raise an `InputError` that lists the differences, if the job's folder holds anything but its run.

    The one difference that is allowed is a greater length, which is returned.
    """
    run, job = run_spec.run, run_spec.job
    refuse_stages(run)
    refuse_a_sweep(run)
    record = read_record(run)
    if record is None:
        return None
    if record.job.kind != job.kind:
        raise _different_run(run_spec, [f"its kind was {record.job.kind} and is now {job.kind}"])
    # A run that ran out of memory has no way on but a smaller micro-batch.
    failed = ((run / layout.STATUS).read_json() or {}).get("state") == "failed"
    any_micro_batch = failed and not job.train.exact
    keys = _changed_keys(record.job, job, any_micro_batch)
    changed_inputs = stage_for(job).changed_inputs(record.job, record.inputs, inputs)
    if not keys and not changed_inputs:
        return None
    obstacle = None
    if job.trains and not changed_inputs and keys.keys() & set(LENGTH_KEYS):
        extension = Extension(run, record.job, total_steps(record.job, run_spec.data), total_steps(job, run_spec.data))
        obstacle = extension.obstacle(job.train)
        others = _changed_keys(extension.with_warmup_in_steps(job.train), job, any_micro_batch).keys() - LENGTH_KEYS
        if obstacle is None and not others:
            return extension
    raise _different_run(run_spec, [*keys.values(), *changed_inputs], obstacle)


def _different_run(run_spec: RunSpec, differences: list[str], advice: str | None = None) -> InputError:
    rename = "this stage another name" if run_spec.job.stage else "this job another name (name=...)"
    lines = [f"{run_spec.run} holds a different run:", *(f"  {each}" for each in differences)]
    lines += [advice] if advice else []
    return InputError("\n".join([*lines, f"Undo the change to resume it, give {rename}, or delete that folder."]))


def refuse_stages(run: Location) -> None:
    if (run / layout.STAGES).is_file():
        raise InputError(f"{run} holds a job with stages. Give this one another name (name=...).")


def refuse_a_sweep(run: Location) -> None:
    if (run / layout.SWEEP).is_file():
        raise InputError(f"{run} holds a sweep. Give this job another name (name=...).")


def _contents(inputs: Inputs) -> Inputs:
    """Leave out the entries that say how a run came about, and not what it is."""
    return {key: value for key, value in inputs.items() if key not in (DEFAULTS, COMMITS, START)}


def _changed_keys(before: Job, now: Job, any_micro_batch: bool) -> dict[str, str]:
    """Return each key that differs, with words that say how."""

    def compared_keys(job: Job) -> dict[str, Any]:
        keys = stage_for(job).fingerprint_keys()
        if job.train.exact and before.train.exact:
            return keys | {"cluster.threads": job.cluster.threads or 1}
        if any_micro_batch:
            keys.pop("train.micro_batch", None)
            if "train.phases" in keys:
                keys["train.phases"] = [phase | {"micro_batch": None} for phase in keys["train.phases"]]
        return {key: value for key, value in keys.items() if key not in _COMPUTE_KEYS}

    old = compared_keys(before)
    new = compared_keys(now)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return {key: f"{key} was {_as_yaml(old.get(key))} and is now {_as_yaml(new.get(key))}" for key in changed}


def _as_yaml(value: Any) -> str:
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else str(value)
