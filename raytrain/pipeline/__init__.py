"""From a job to a finished run.

`raytrain run` goes through these modules in order:

1. `multi_stage` checks every stage of a job file, and then runs them one after another.
2. `runner` runs one job. It has `plan` settle the job, has `fingerprint` compare it with what its folder holds, takes
   the run's lease, and records how the run ends.
3. `stages` has a class for each kind of job, which does the work. `stages/base.py` shows how to add a kind.
4. `launchers` start the workers, if the stage trains.
"""
