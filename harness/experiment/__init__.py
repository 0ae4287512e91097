"""From an experiment file to a validated list of runs."""
