"""The names of the files and folders of a run."""

import uuid

JOB = "job.yaml"
INPUTS = "inputs.json"
STATUS = "status.json"
RESULT = "result.json"
STAGES = "stages.json"
SWEEP = "sweep.json"
PROVENANCE = "provenance.json"
CHECKPOINTS = "checkpoints"
OUTCOMES = "outcomes"
TRACKERS = "trackers"
TOPICS = "topics.json"
STOP = "stop.json"
DRAFTS = ".drafts"
LABELS = "labels"
"""The folder of a storage that holds its labelling projects."""
QUEUE = ".queue"
"""The queue's own folder, both in a storage and in the folder of a run that was submitted."""


def new_draft() -> str:
    """Return the name of a new folder to write an output in. The driver moves it into place when it is complete."""
    return f"{DRAFTS}/{uuid.uuid4().hex[:8]}"


def shorter_model(steps: int) -> str:
    """Return the name under which a run that was made longer keeps the model of its first `steps` steps."""
    return f"model-{steps}"


SUBMISSION = f"{QUEUE}/submission.json"

COMMITS = "commits"
"""The entry of `INPUTS` that has the commit or the version that each of the job's names for a model stood for."""
START = "start"
"""The entry of `INPUTS` that names the folder, in the storage's cache, of the model that the workers start from."""
