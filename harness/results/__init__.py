"""The results folder: its tables, its manifest, and a folder for each run."""
