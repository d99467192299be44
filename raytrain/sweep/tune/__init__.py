"""The parts of a sweep that use Ray Tune."""
