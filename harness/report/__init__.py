"""The report, computed from the stored tables alone."""
