"""The typed job file."""
