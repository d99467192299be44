"""`raytrain audit`: wrong labels, confident errors, weak groups, calibration and thresholds."""
