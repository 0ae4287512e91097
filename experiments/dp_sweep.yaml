# Our framework against PyTorch DDP on full MNIST. docs/experiments.md lists every setting.
name: dp_sweep
dataset: mnist
model: mlp
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
epochs: 3
target_accuracy: 0.95
sweep:
  framework: [impl, torch]
  workers: [1, 2, 4]
  batch_size: [64, 128, 256]
