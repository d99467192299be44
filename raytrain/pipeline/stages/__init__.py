"""The kinds of stage that a job can be, each in a file of its own.

`base.py` has the `Stage` protocol and shows how to add a kind. The kinds are registered in `config/stage_kinds.py`,
since reading a job file needs their names. `task_base.py` and `text_base.py` hold what several of them share.
"""
