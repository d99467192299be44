"""Reading, splitting and tokenizing a job's data once, whether it is labelled records or a corpus."""
