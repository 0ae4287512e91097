# Each transport and all-reduce algorithm against gloo. docs/distributed.md describes them.
name: transports
dataset: mnist
model: mlp
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
epochs: 3
batch_size: 64
train_samples: 6400
sweep:
  framework: [impl, torch]
  workers: [2, 4]
  transport: [shm, tcp, dask]
  algorithm: [auto, ring, tree, hub]
