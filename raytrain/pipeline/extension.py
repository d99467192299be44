"""Making a run longer. Under `train.schedule: wsd` it goes back to before its cool-down, and on from there."""

from dataclasses import dataclass

from raytrain.config.job import Job
from raytrain.config.train import Train, in_steps
from raytrain.errors import InputError
from raytrain.runs import layout, manifest
from raytrain.runs.events import Extended
from raytrain.runs.writer import RunWriter
from raytrain.storage import Location

LENGTH_KEYS = ("train.steps", "train.epochs")


@dataclass(frozen=True)
class Extension:
    """The change from the job that a run has on record, `before`, to one of another length."""

    run: Location
    before: Job
    steps_before: int
    steps: int

    def with_warmup_in_steps(self, now: Train) -> Job:
        """Return the recorded job with its warm-up as a number of steps, if `now` gives it as just that number."""
        if now.warmup == in_steps(self.before.train.warmup, self.steps_before):
            return self.before.with_values("train", warmup=now.warmup)
        return self.before

    def obstacle(self, now: Train) -> str | None:
        """Return why the run cannot go on to the new length, and what to do instead, or None if it can."""
        before = self.before.train
        if self.steps <= self.steps_before:
            return "A run can be made longer, but not shorter." if self.steps < self.steps_before else ""
        start_anew = f"To train its model further, give the job another name and set model={self._latest_model()}."
        if before.schedule != "wsd":
            return (
                f"Only a run that began with train.schedule: wsd can be made longer, and this one has "
                f"{before.schedule}. {start_anew} Add train.schedule=wsd, so that the new run can be made longer."
            )
        if now.schedule != "wsd":
            return "To make the run longer, keep train.schedule: wsd."
        if before.phases:
            return f"A run with train.phases cannot be made longer, since each phase is a share of it. {start_anew}"
        shares = now.warmup_shares()
        if list(shares) == ["train.warmup"]:
            return (
                "train.warmup is a share of the steps, so a longer run would have warmed up differently. Set "
                f"train.warmup={in_steps(before.warmup, self.steps_before)}, the steps that it came to, to go on."
            )
        if shares:
            return f"{list(shares)[-1]} is a share of the steps, and would have to be a number of them. {start_anew}"
        return None

    def go_back_to(self, step: int, run_writer: RunWriter) -> None:
        """Keep the shorter model, and take the run back to its `checkpoint_step`.

        The folder still holds the shorter job throughout. After a kill at any point, either job can go on from it.
        """
        checkpoints = self.run / layout.CHECKPOINTS
        self._keep_the_shorter_model()
        (self.run / layout.RESULT).delete()
        (self.run / layout.TRACKERS).delete()  # a tracker cannot forget the cool-down, so it gets a new run
        for name in manifest.list_checkpoints(checkpoints):
            if manifest.step_of(name) > step:
                manifest.remove(checkpoints / name)
        run_writer.record(Extended(step=step, steps_before=self.steps_before, steps=self.steps))

    def checkpoint_step(self) -> int:
        """Return the step to go on from. Raise `InputError` if the run has only checkpoints of its cool-down."""
        checkpoints = self.run / layout.CHECKPOINTS
        last = self.before.train.last_step_before_cooldown(self.steps_before) or 0
        published = [name for name, whole in manifest.list_checkpoints(checkpoints).items() if whole]
        for name in published:
            if manifest.step_of(name) <= last and _is_whole(checkpoints / name):
                return manifest.step_of(name)
        if not last or not (published or (self.run / layout.RESULT).is_file()):
            return 0
        raise InputError(
            f"{self.run} cannot be made longer: it has no whole checkpoint from before its cool-down, which began "
            f"after step {last:,}. Put that back, or give the job another name to train it from the start."
        )

    def _keep_the_shorter_model(self) -> None:
        """It is copied, not moved, so that `model/` still answers until the longer one takes its place."""
        result = (self.run / layout.RESULT).read()
        if result is None or not (self.run / "model").files():
            return
        draft = self.run / layout.new_draft()
        (self.run / "model").copy_to(draft)
        (draft / layout.RESULT).write(result)
        draft.move_to(self.run / layout.shorter_model(self.steps_before))

    def _latest_model(self) -> Location:
        checkpoints = self.run / layout.CHECKPOINTS
        newest = next((name for name, whole in manifest.list_checkpoints(checkpoints).items() if whole), None)
        return checkpoints / newest if newest and not (self.run / layout.RESULT).is_file() else self.run


def warnings_about_wsd(train: Train, steps: int) -> list[str]:
    """Return what keeps a `wsd` run from being what its user would expect."""
    if train.last_step_before_cooldown(steps) is None:
        return []
    warnings = [
        f"{key} is a share of the steps. Give it as a number of steps, so that the run can be made longer."
        for key in train.warmup_shares()
    ]
    last = max(steps - in_steps(train.cooldown, steps), 0)
    if in_steps(train.warmup, steps) > last:
        warnings.append(
            f"The warm-up of {in_steps(train.warmup, steps):,} steps runs into the cool-down, which begins after step "
            f"{last:,}, so the rate never stays at train.lr. Lower train.warmup or train.cooldown."
        )
    return warnings


def _is_whole(checkpoint: Location) -> bool:
    with checkpoint.reading() as folder:
        try:
            manifest.verify(folder)
        except manifest.Damaged:
            return False
    return True
