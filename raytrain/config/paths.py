"""Where a job's relative paths start."""

import glob
import os
from pathlib import Path

from raytrain.config.job import Job

Starts = dict[str, Path]
"""For keys that were set from outside the job file, the folder that their relative paths start at."""


def anchor_paths(job: Job, folder: Path, typed: Starts) -> Job:
    """Make local paths absolute, so that the job means the same on every node and from every folder."""

    def absolute(key: str, path: str) -> str:
        start = typed.get(key, folder)
        return path if "://" in path else os.path.normpath(start.absolute() / Path(path).expanduser())

    def model(key: str, name: str | None) -> str | None:
        is_path = name and (name.startswith((".", "~")) or Path(absolute(key, name)).is_dir())
        return absolute(key, name) if name and is_path else name

    def anchored(key: str, path: str, root: str | None) -> str:
        return path if root is not None or path.startswith("@") else absolute(key, path)

    job = job.model_copy(update={"data": job.data.with_paths(anchored)})
    for name, each in job.data.mix.items():
        if each.root is not None:
            rooted = each.model_copy(update={"root": absolute(f"data.mix.{name}.root", each.root)})
            job = job.with_values("data", mix=job.data.mix | {name: rooted})
    if job.data.root is not None:
        job = job.with_values("data", root=absolute("data.root", job.data.root))
    elif found := job.data.collection:
        tables = {
            name: tuple(absolute(f"data.collection.{name}", path) for path in getattr(found, name))
            for name in ("corpus", "queries")
        }
        job = job.with_values("data", collection=found.model_copy(update=tables))
    if job.distill:
        pool = {path: absolute("distill.unlabeled", path) for path in job.distill.unlabeled}
        beside = [whole if job.data.root is None or glob.glob(whole) else path for path, whole in pool.items()]  # noqa: PTH207
        job = job.with_values("distill", teacher=model("distill.teacher", job.distill.teacher), unlabeled=tuple(beside))
    if job.export:
        job = job.with_values("export", model=model("export.model", job.export.model))
    if merge := job.merge:
        files = {
            name: tuple(path and absolute(f"merge.{name}", path) for path in getattr(merge, name))
            for name in ("statistics", "dev")
        }
        models = tuple(model("merge.models", name) for name in merge.models)
        job = job.with_values("merge", models=models, **files).model_copy(update={"model": models[0]})
    return job.model_copy(
        update={
            "storage": absolute("storage", job.storage),
            "model": job.export.model if job.export else model("model", job.model),
            "tokenizer": model("tokenizer", job.tokenizer),
        }
    )
