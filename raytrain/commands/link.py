"""`raytrain link`: a model for entities and a linker, made into one model folder that reads plain texts."""

from raytrain.commands.output import new_folder
from raytrain.config.data import ReadOptions
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core.entities import EntityTask
from raytrain.tasks.entity_linking import RECOGNIZER, EntityLinking
from raytrain.tasks.linking import Linking


def join_models(recognizer: str, linker: str, output: str) -> str:
    """Write both models to a new folder, and return its address."""
    target = new_folder(output)
    first, second = SavedModel.find(recognizer), SavedModel.find(linker)
    if not isinstance(first.task, EntityTask):
        raise InputError(f"{first.name} is a model for {first.metadata.task}, and the first model must find entities.")
    if sum(column.required for column in first.task.columns(ReadOptions(), labelled=False).values()) > 1:
        raise InputError(f"{first.name} needs a domain beside each text, and the joined model is given only the text.")
    if not isinstance(second.task, Linking) or isinstance(second.task, EntityLinking):
        raise InputError(f"{second.name} is a model for {second.metadata.task}, and the second must be for linking.")
    with target.writing() as folder:
        first.copy_to(folder / RECOGNIZER)
        second.copy_to(folder)
        joined = {"task": "entity_linking", "reading": ReadOptions(), "suffix": None}
        second.metadata.model_copy(update=joined).write(folder)
    return str(target)
