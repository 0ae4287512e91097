# One CPU worker, one GPU and four. docs/gpu.md says what to install; without it, the runs on
# cuda are skipped.
name: gpu
dataset: mnist
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
epochs: 3
sweep:
  framework: [impl, torch]
  model: [mlp, cnn]
  batch_size: [8, 256]
  device: [cpu, cuda]
  workers: [1, 4]
exclude:
  - {device: cpu, workers: 4}
