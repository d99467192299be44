"""Many runs of one job, on Ray Tune. Only `on_tune`, `actor`, `room` and `analysis` know of Ray."""
