"""The settings that have options, such as `{name: sgd, lr: 0.1}`, with a file for each kind."""
