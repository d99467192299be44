"""Executing a sweep's runs in Ray Tune's actors."""
