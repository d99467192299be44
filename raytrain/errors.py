"""The failures that raytrain explains to its user. Any other exception is a bug."""


class RaytrainError(Exception):
    """A failure whose message is complete without a traceback."""


class InputError(RaytrainError):
    """A fault in the job file, the data or the arguments. Commands exit with status 2."""


class StorageError(RaytrainError):
    """A read or write that failed after its retries."""


class TrainingError(RaytrainError):
    """Training cannot go on, because the same error came back or the loss stayed non-finite."""


class ExportError(RaytrainError):
    """A model could not be converted, or converting it cost more than `export.max_drop`."""


class Stopped(RaytrainError):
    """The run was asked to stop before it finished. Repeating the command resumes it."""
