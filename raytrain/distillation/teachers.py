"""Whether a teacher suits its student, and putting it where every node can read it."""

from raytrain.config.data import ReadOptions
from raytrain.config.job import Distill, Job
from raytrain.config.validation import some, suggest, validate
from raytrain.data.io.sources import suffix_of
from raytrain.data.preparation.encoding import DistillData
from raytrain.data.prepared import Prepared
from raytrain.distillation.teacher_spec import Teacher
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.distillation import distillation_for, has_blank_answer
from raytrain.tasks.core.task import Task, is_variant_of, outputs_of


def is_asked_at_each_step(settings: Distill, task: Task) -> bool:
    """Return whether the teacher runs at each step, rather than labelling the data once.

    It has to if the student learns from hidden states or from a logit for every token, which are too large to store.
    """
    return bool(settings.hidden) or not has_blank_answer(task)


def find_suitable(job: Job, task: Task) -> SavedModel | None:
    """Return the job's teacher, if it has one, or raise `InputError` if that cannot teach this task."""
    if job.distill is None:
        return None
    teacher = SavedModel.find(job.distill.teacher)
    completing = capabilities.for_route(teacher.task, "completions")
    if not is_variant_of(teacher.task, type(task)) and isinstance(completing, type(task)):
        teacher = SavedModel.find(job.distill.teacher, {"task": job.task, "options": job.options})
    _check_suitable(job, task, teacher.task, teacher.metadata.task)
    if teacher.other_members and is_asked_at_each_step(job.distill, task):
        raise InputError(f"The teacher {teacher.name} is an ensemble, which has no hidden states of its own to match.")
    return teacher


def distill_data_of(job: Job, task: Task) -> DistillData | None:
    """Return the job's unlabelled files and how to read them, or None if it has no teacher and no reference."""
    if job.distill is None:
        return DistillData((), ReadOptions(), with_records=True) if needs_a_reference(job, task) else None
    pool = job.distill.unlabeled
    same_kind = bool(pool and job.data.train) and suffix_of(pool[0]) == suffix_of(job.data.train[0])
    inherited = job.data.carried_over(same_kind) | {"bad_rows": job.data.bad_rows}
    if same_kind:
        inherited |= {"encoding": job.data.encoding}
    reading = validate(ReadOptions, inherited | job.distill.reading, "The job", prefix="distill.reading.")
    return DistillData(pool, reading, with_records=not is_asked_at_each_step(job.distill, task))


def _check_suitable(job: Job, task: Task, teacher: Task, teacher_kind: str) -> None:
    assert job.distill
    if not is_variant_of(teacher, type(task)):
        raise InputError(f"The teacher {job.distill.teacher} is a model for {teacher_kind}, not for {job.task}.")
    if capabilities.trains_on_a_corpus(task) and teacher.head != task.head:
        raise InputError(
            f"The teacher {job.distill.teacher} has the heads of {teacher_kind}. Add a stage of {job.task}."
        )
    distillation_for(task, job.distill).check(job.task)
    if not is_asked_at_each_step(job.distill, task):
        return
    needs = "distill.hidden needs" if job.distill.hidden else "Distilling a language model needs"
    probes = (each.tokenizer.add_special_tokens(*each.tokenizer.encode(["The É.", "a"])) for each in (task, teacher))
    ours, theirs = (probe["input_ids"].tolist() for probe in probes)
    if task.tokenizer.pretrained.get_vocab() != teacher.tokenizer.pretrained.get_vocab() or ours != theirs:
        raise InputError(
            f"{needs} a student with the teacher's tokenizer, and {job.model} has another. "
            "Choose such a model, or take some of the teacher's own layers with `layers`."
        )
    if task.tokenizer.max_length > teacher.tokenizer.max_length:
        raise InputError(f"{needs} data.max_length of at most {teacher.tokenizer.max_length}, the teacher's own.")


def match_outputs(job: Job, saved: SavedModel, task: Task) -> list[int]:
    """Return, for each of the teacher's outputs, the student's that has its name, or -1 if it is to be dropped."""
    assert job.distill
    teacher, student = saved.outputs, outputs_of(task)
    renamed = job.distill.labels
    if len(teacher) == len(student) == 1:
        return [0]
    for name in renamed:
        if name not in teacher:
            raise InputError(f"distill.labels: the teacher has no label {name!r}.{suggest(name, teacher)}")
    folded = [name.casefold() for name in student]
    known: dict[str, int] = {name: n for n, name in enumerate(folded) if folded.count(name) == 1}
    known |= {name: n for n, name in enumerate(student)}
    names = [renamed.get(name, name) for name in teacher]
    columns = [-1 if name is None else known.get(name, known.get(name.casefold())) for name in names]
    spare = [str(name) for name, column in zip(names, columns, strict=True) if column is None]
    untaught = [name for column, name in enumerate(student) if column not in columns]
    if spare or untaught:
        sides = {"only the teacher has": spare, "only the data has": untaught}
        listed = "; ".join(f"{side} {some(each)}" for side, each in sides.items() if each)
        raise InputError(
            f"The teacher's labels are not the data's: {listed}. "
            "In distill.labels, give each of the teacher's the data's name for it, or null to drop it."
        )
    return [column for column in columns if column is not None]


def stage_teacher(job: Job, task: Task, saved: SavedModel, data: Prepared, storage: Location) -> Teacher:
    """Copy the teacher to the storage's cache, and return what the workers need to know of it."""
    assert job.distill
    weights = saved.weights_digest()
    columns = match_outputs(job, saved, task)

    key = digest([weights, saved.config.to_json_string(), saved.task.signature()])
    labelled = storage / ".cache" / "labelled" / digest([key, columns, data.location.name])
    model = cached(storage, "teachers", key, saved.copy_to)
    return Teacher(model, weights, columns, None if is_asked_at_each_step(job.distill, task) else labelled)


def needs_a_reference(job: Job, task: Task) -> bool:
    return job.trains and isinstance(task, capabilities.ScoredByReference)


def reference_of(job: Job, model: Location, data: Prepared, storage: Location) -> Teacher:
    """Return the starting model as the teacher that scores the training examples."""
    seed = job.train.seed if job.weights == "random" else None
    rounding = [job.train.precision, job.lora.bits if job.lora else None]
    key = digest([model.name, job.init, seed, rounding, data.location.name])
    return Teacher(model, model.name, [], storage / ".cache" / "labelled" / key)
