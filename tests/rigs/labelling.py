"""Labelling projects on a tiny encoder, and an annotator who knows the right answers."""

from raytrain.labelling.creation import Request, open_project
from raytrain.labelling.desk import Desk
from raytrain.labelling.project import Project
from raytrain.pipeline.plan import make_plan
from raytrain.storage import locate
from tests.rigs.project import changed


def made(project, rows, storage=None, **options):
    """Return the folder of a project named `pool`. `rows` may also be a file."""
    pool = project.write("pool.jsonl", rows) if isinstance(rows, list) else rows
    request = Request(str(pool), **{"encoder": str(project.models["bert"]), "name": "pool"} | options)
    return open_project(locate(storage or project.folder / "runs"), request, lambda _: None, lambda _: None)


def desk_at(folder):
    return Desk(Project(folder))


def label(desk, annotator, answer_for, count):
    """Answer `count` texts, and return the cards that were shown."""
    cards = [desk.next_for(annotator)]
    for _ in range(count):
        desk.wait()
        cards.append(desk.answer(annotator, cards[-1].item, answer_for(cards[-1])))
    desk.wait()
    return cards[:-1]


def as_trained_on(project, folder, task, **keys):
    """Return the records that a job reads from a project's folder of answers, and what `check` says of them."""
    job = changed(project.job(task, [8]), data={"train": str(folder), "dev": str(folder), "max_length": 32} | keys)
    plan = make_plan(job)
    return list(plan.data.open()["dev"].records()), " ".join(plan.warnings)
