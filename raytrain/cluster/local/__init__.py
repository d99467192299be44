"""Ray clusters on one machine, for laptops, drills and tests."""
