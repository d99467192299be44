"""Copying a submitted job's local inputs and its own modules into the storage. A copy is named by its content."""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from raytrain.config.job import Job, is_users_own
from raytrain.config.paths import with_inputs
from raytrain.data.io.sources import find_sources
from raytrain.errors import InputError
from raytrain.models.hf import find_folder
from raytrain.runs.layout import LABELS
from raytrain.service.queue import Queue
from raytrain.storage import Location, locate
from raytrain.storage.location import digest, file_digest
from raytrain.storage.retries import in_parallel

MAX_INPUT_BYTES = 500 << 20
MAX_INPUT_FILES = 20_000
MAX_MODULE_BYTES = 50 << 20

_PATTERN = re.compile(r"[*?\[{]")
_HIDDEN = re.compile(r"(^|/)(\.|__pycache__/)")


def upload_inputs(jobs: Iterable[Job], queue: Queue, warn: Callable[[str], None]) -> dict[str, str]:
    """Return the address that each local input of the jobs has from now on, by the path that the jobs give it."""
    addresses: dict[str, str] = {}

    def upload(kind: str, path: str) -> str:
        if path not in addresses:
            addresses[path] = _upload_input(kind, path, queue, warn)
        return path

    for job in jobs:
        with_inputs(job, upload)
    return addresses


def upload_modules(jobs: Iterable[Job], callbacks: Iterable[str], queue: Queue) -> str | None:
    """Copy the modules that the jobs name, and those beside them that they import. Return the copy's address.

    They must have been imported. One that is installed as a package is taken to be installed on the cluster too.
    """
    names = [*(name for job in jobs for name in (job.task, job.train.optimizer) if is_users_own(name)), *callbacks]
    files: dict[str, Path] = {}
    for name in {re.split(r"[.:]", name)[0] for name in names}:
        root = _import_root(name)
        if root:
            _add_module(name, root, files)
    if sum(file.stat().st_size for file in files.values()) > MAX_MODULE_BYTES:
        raise InputError(
            f"The job's own modules are over the {MAX_MODULE_BYTES >> 20} MB that are copied. Move the data out of "
            "their package, or install it on the cluster and here."
        )
    return str(_copy(files, queue)) if files else None


def _upload_input(kind: str, given: str, queue: Queue, warn: Callable[[str], None]) -> str:
    path = Path(os.path.normpath(Path(given).expanduser()))
    storage = queue.storage.path
    if storage and path.is_relative_to(storage) and not path.is_relative_to(storage / LABELS):  # those still grow
        return str(path)
    if kind == "model":
        path = find_folder(str(path), weights=True)
        files = [path / name for name in locate(path).files() if not _HIDDEN.search(name)]
    else:
        files = [each.path for source in find_sources([str(path)]) for each in (source, *source.partners)]
    if len(files) > MAX_INPUT_FILES or sum(file.stat().st_size for file in files) > MAX_INPUT_BYTES:
        warn(
            f"{path} is over {MAX_INPUT_BYTES >> 20} MB or {MAX_INPUT_FILES:,} files, so it is not copied. The "
            "cluster's nodes must see it at that path, and it must not change until the run has finished."
        )
        return str(path)
    base = _base_of(path)
    return f"{_copy({str(file.relative_to(base)): file for file in files}, queue)}/{path.relative_to(base)}"


def _base_of(path: Path) -> Path:
    """Return the folder from which names are kept. A document's label may be the name of the folder that it is in."""
    if path.is_dir():
        return path.parent
    if path.is_file():
        return path.parent.parent
    return next(parent for parent in path.parents if parent.is_dir() and not _PATTERN.search(parent.name)).parent


def _copy(files: dict[str, Path], queue: Queue) -> Location:
    folder = queue.folder / "files" / digest({name: file_digest(file) for name, file in files.items()})
    sizes = {name: version.size for name, version in folder.versions().items()}
    missing = [name for name, file in files.items() if sizes.get(name) != file.stat().st_size]
    in_parallel(lambda name: (folder / name).upload(files[name]), missing, threads=8)
    return folder


def _import_root(name: str) -> Path | None:
    """Return the folder that a top-level module was imported from, unless it is raytrain or an installed package."""
    module = sys.modules.get(name)
    if name == "__main__":
        raise InputError("A class in __main__ cannot be submitted. Move it to a module beside the job file.")
    if module is None or name == "raytrain":
        return None
    path = Path(next(iter(getattr(module, "__path__", ())), None) or str(module.__file__))
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )
    return None if is_installed else path.absolute().parent


def _add_module(name: str, root: Path, files: dict[str, Path]) -> None:
    """Add a module or a whole package in `root`, and then each other one there that it imports."""
    found = [root / f"{name}.py"]
    if any((root / name).glob("**/*.py")):
        found += (root / name).rglob("*")
    named = {str(file.relative_to(root)): file for file in found if file.is_file()}
    new = {name: file for name, file in named.items() if name not in files and not _HIDDEN.search(name)}
    files |= new
    for imported in {each for file in new.values() if file.suffix == ".py" for each in _imports_of(file)}:
        if imported != "raytrain" and imported not in sys.stdlib_module_names:
            _add_module(imported, root, files)


def _imports_of(file: Path) -> Iterable[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # then nothing can import it either
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
