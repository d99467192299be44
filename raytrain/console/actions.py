"""The console's JSON routes: the list of runs, and what a person can do to them."""

import dataclasses
import json
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Body, File, Form, UploadFile
from fastapi.responses import JSONResponse, Response

from raytrain.console.site import Site
from raytrain.errors import InputError, RaytrainError
from raytrain.service import control
from raytrain.service.listing import ListedRun
from raytrain.service.submission import read_submission
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import without_nan

_CHECK_SECONDS = 1800
_checks = threading.Semaphore(2)

Text = Annotated[str, Form()]


def action_routes(site: Site) -> APIRouter:
    routes = APIRouter(prefix="/api")

    def folder_of(name: str) -> Location:
        return site.folder(site.run(name, site.lister()).name)

    @routes.get("/runs")
    def all_runs() -> Response:
        return JSONResponse(list(map(_as_json, site.runs(site.lister()))))

    @routes.get("/runs/{name}")
    def one_run(name: str) -> Response:
        return JSONResponse(_as_json(site.run(name, site.lister())))

    @routes.post("/runs/{name}/stop")
    def stop(name: str) -> Response:
        control.stop(folder_of(name), by="the console")
        return one_run(name)

    @routes.post("/runs/{name}/resume")
    def resume(name: str) -> Response:
        folder = folder_of(name)
        if read_submission(folder):
            control.resume(folder)
        else:  # its job has to be checked first
            _command(["resume", "--", str(folder)])
        return one_run(name)

    @routes.post("/runs/{name}/priority")
    def set_priority(name: str, priority: Annotated[int, Body(embed=True)]) -> Response:
        control.set_priority(folder_of(name), priority)
        return one_run(name)

    @routes.post("/submit")
    def submit(
        job: Text = "",
        path: Text = "",
        name: Text = "",
        overrides: Text = "",
        owner: Text = "",
        priority: Annotated[int, Form()] = 0,
        dry_run: Annotated[bool, Form()] = False,
        files: Annotated[list[UploadFile] | None, File()] = None,
    ) -> Response:
        if bool(job.strip()) == bool(path.strip()):
            raise InputError("Give either the text of a job file, or the path of one on the console's machine.")
        options = ["--json", f"--priority={priority}"]
        if owner.strip():
            options.append(f"--owner={owner}")
        if dry_run:
            options.append("--dry-run")
        keys = [*_split(overrides), f"storage={json.dumps(str(site.storage), ensure_ascii=False)}"]
        if name.strip():
            keys.append(f"name={name.strip()}")
        with scratch_folder() as scratch:
            file = Path(path.strip()).expanduser().absolute() if path.strip() else _write(job, files or [], scratch)
            folder = file.parent if file.parent.is_dir() else scratch
            output = _command(["submit", *options, "--", str(file), *keys], folder, hide=f"{scratch}/")
        found = json.loads(output)
        findings = bytes(site.page("findings.html", found=found).body).decode()
        return JSONResponse(found | {"html": findings})

    return routes


def _as_json(run: ListedRun) -> Any:
    return without_nan(dataclasses.asdict(run))


def _split(overrides: str) -> list[str]:
    try:
        return shlex.split(overrides)
    except ValueError as error:
        raise InputError(f"The overrides cannot be read: {error}.") from None


def _write(job: str, uploads: list[UploadFile], folder: Path) -> Path:
    """Lay the uploaded files out in a folder, put the job beside them, and return its file."""
    for upload in uploads:
        name = PurePosixPath(upload.filename or "")
        if name.is_absolute() or ".." in name.parts or not str(name).isprintable():
            raise InputError("The name of an uploaded file must be a path within the job's folder.")
        if not name.parts:  # a form's empty field
            continue
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as stream:
                shutil.copyfileobj(upload.file, stream)
        except OSError as error:
            raise InputError(f"Cannot keep the file {name}: {error.strerror}.") from None
    file = folder / "submitted.yaml"
    file.write_text(job, encoding="utf-8")
    return file


def _command(arguments: list[str], folder: Path | None = None, hide: str = "") -> str:
    """Run a command and return what it prints. A check loads torch and a user's own code, which stay out of here."""
    if any("\0" in argument for argument in arguments):
        raise InputError("A field holds a NUL character.")
    command = [sys.executable, "-P", "-m", "raytrain", *arguments]
    try:
        with _checks:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_CHECK_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise RaytrainError(f"The check took over {_CHECK_SECONDS // 60} minutes. Use `raytrain submit`.") from None
    output, errors = (stream.decode(errors="replace").replace(hide, "") for stream in (done.stdout, done.stderr))
    if done.returncode:
        message = ("\n" + errors).rpartition("\nError: ")[2].strip()
        raise InputError(message) if done.returncode == 2 else RaytrainError(message)
    return output
