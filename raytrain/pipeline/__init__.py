"""From a job to a finished run: plan it, check it against what is stored, and train it."""
