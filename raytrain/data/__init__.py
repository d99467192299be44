"""From a job's files to the examples of each training step.

`io` finds the files and reads their rows as records. `labelled` splits and tokenizes records into shards, and `corpus`
does the same for a language model's text, in partitions that the nodes share. Both end in a `prepared.Prepared`.
`samplers` then says which examples make up a step. Start with `records`, which defines the types that all of these use.
"""
