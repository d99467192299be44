"""`raytrain prompt`: a copy of a model that keeps its task, its template and its shots, ready to be served."""

from raytrain.commands.output import new_folder
from raytrain.config.overrides import Overrides
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.files import split_overrides
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.shots import with_shots_from
from raytrain.tasks.core.shots import TakesShots


def save_prompt(model: str, output: str, overrides: Overrides, shots: int, shots_from: str | None) -> str:
    """Write the model to a new folder with these overrides as its own, and return the folder's address."""
    target = new_folder(output)
    use, reading = split_overrides(overrides)
    saved = SavedModel.find(model, with_shots_from(model, use, shots, shots_from, reading))
    if not isinstance(saved.task, TakesShots):
        raise InputError(f"The {saved.metadata.task} task has no prompt. Add task=prompted or task=completion.")
    saved.task.encode([Record("a", "a")])  # refuses shots that leave no room for a text
    with target.writing() as folder:
        saved.copy_to(folder)
    return str(target)
