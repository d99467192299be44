"""The parts of a sweep that use Ray Tune.

`tuner`, `actor` and `resources` execute the runs. `experiment`, `analysis` and `callbacks` give Tune's tools, and the
user's Tune callbacks, each trial's config, results and checkpoint.
"""
