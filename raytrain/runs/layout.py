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
STOP = "stop.json"
DRAFTS = ".drafts"
QUEUE = ".queue"
"""The queue's own folder, both in a storage and in the folder of a run that was submitted."""


def new_draft() -> str:
    """Return the name of a new folder to write an output in. The driver moves it into place when it is complete."""
    return f"{DRAFTS}/{uuid.uuid4().hex[:8]}"


SUBMISSION = f"{QUEUE}/submission.json"
