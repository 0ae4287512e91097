"""The report, which is computed from a results folder alone and so can be rebuilt at any time.

| Module | Job |
|---|---|
| `series`, `pairs`, `metrics`, `comparison` | Pool the runs, and pair ours with torch's |
| `study` | Tunes, finds what the sweep asks, and ranks the answers |
| `summary`, `against_torch` | Write the title and the opening sentences |
| `tables`, `fastest`, `devices`, `plots` | Make the tables and the figures |
| `notes`, `method`, `glossary` | Say what a reader must know about them |
| `pages`, `terminal` | Write all that as HTML, Markdown and LaTeX, and print its main part |
"""
