"""What the console's routes share: the storage, the list of its runs, and the templates."""

import threading
import time
from typing import Any
from urllib.parse import quote

import jinja2
from fastapi import HTTPException
from fastapi.responses import HTMLResponse

from raytrain import wording
from raytrain.report.sections import templates
from raytrain.service.listing import WAITING, ListedRun, Lister, in_order
from raytrain.service.queue import Queue
from raytrain.storage import Location

_REREAD_AT_ONCE = 32


class Site:
    """The console of one storage. `dashboard` and `price` take the place of the scheduler's."""

    def __init__(
        self, storage: Location, dashboard: str | None, price: float | None, project: str | None = None
    ) -> None:
        self.storage = storage
        self.project = project
        """The one labelling project that is served, if the rest of the console is not."""
        self.queue = Queue(storage)
        self._dashboard = dashboard
        self._price = price
        self._known: dict[str, ListedRun | None] = {}
        """Each folder's run as it was last read, with the stalest first."""
        self._lock = threading.Lock()
        self._templates = templates(jinja2.PackageLoader(__package__))
        self._templates.filters |= {
            "ago": lambda moment: wording.ago(moment, time.time()),
            "duration": wording.duration,
            "number": wording.number,
            "counted": wording.counted,
            "segment": lambda name: quote(name, safe=""),
            "tone": tone_of,
        }

    def lister(self) -> Lister:
        return Lister(self.storage, self._price)

    def runs(self, lister: Lister) -> list[ListedRun]:
        """Return all runs. In an object store, those that have ended are read again only a few at a time."""
        names = [*self.storage.folders(), *lister.drivers]
        if self.storage.path:
            return in_order(lister.read(names))
        with self._lock:
            present = set(names)
            known = {name: run for name, run in self._known.items() if name in present}
            due = {name for name, run in known.items() if run and run.is_active} | (
                {*lister.tickets, *lister.drivers} & present
            )
            due |= {*list(known)[:_REREAD_AT_ONCE], *(present - known.keys())}
            fresh = dict.fromkeys(due) | {run.name: run for run in lister.read(list(due))}
            self._known = {name: run for name, run in known.items() if name not in due} | fresh
            return in_order([run for run in self._known.values() if run])

    def folder(self, *names: str) -> Location:
        """Return a folder in the storage. No name may lead out of it, or into the queue's own files."""
        folder = self.storage
        for name in names:
            if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\") or len(name) > 128:
                raise HTTPException(404, "There is no such run.")
            folder = folder / name
        return folder

    def run(self, name: str, lister: Lister) -> ListedRun:
        run = lister.read_one(self.folder(name).name)
        if run is None:
            raise HTTPException(404, f"There is no run or sweep named {name}.")
        return run

    def dashboard(self, lister: Lister) -> str | None:
        address = self._dashboard or (lister.state.dashboard if lister.has_a_scheduler else None)
        return address.rstrip("/") if address and address.startswith(("http://", "https://")) else None

    def page(self, template: str, status: int = 200, lister: Lister | None = None, **values: Any) -> HTMLResponse:
        """Render a template. With `lister`, the page's header shows the storage and the scheduler."""
        if lister:
            values |= {"storage": str(self.storage), "lister": lister, "dashboard": self.dashboard(lister)}
        page = self._templates.get_template(template).render(values, only_project=self.project)
        return HTMLResponse(page.encode(errors="replace"), status)


def tone_of(run: ListedRun) -> str:
    """Return the group of states that a run's is in, which gives it its colour and by which runs are filtered."""
    if run.state in ("failed", "damaged"):
        return "failed"
    if run.state in ("stopped", "interrupted"):
        return "stopped"
    if run.state in WAITING:
        return "waiting"
    return "running" if run.is_active else "finished"
