"""The kinds of stage that a job can be."""
