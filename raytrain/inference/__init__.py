"""Running a trained model: the same encode and decode for evaluation, prediction and serving."""
