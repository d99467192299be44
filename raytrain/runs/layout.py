"""The names in a run folder that more than one layer needs."""

import uuid

JOB, INPUTS, STATUS, RESULT = "job.yaml", "inputs.json", "status.json", "result.json"
STAGES, SWEEP = "stages.json", "sweep.json"
PROVENANCE = "provenance.json"
OUTCOMES = "outcomes"
DRAFTS = ".drafts"


def new_draft() -> str:
    """A folder to write an output in, which the driver moves into place."""
    return f"{DRAFTS}/{uuid.uuid4().hex[:8]}"
