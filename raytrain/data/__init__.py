"""From a job's files to the examples of each training step.

`io` finds the files and reads their rows as records. `preparation` splits and tokenizes them into `shards`. A language
model's text becomes token files instead, which `corpus` makes in partitions that the nodes share. Both ways end in a
`prepared.Prepared`, and `samplers` then says which examples make up a step. Start with `records`, which defines the
types that all of these use.
"""
