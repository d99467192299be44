"""A sweep as Ray Tune's tools see it: result files, the result grid and users' Tune callbacks."""
