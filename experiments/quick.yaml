# A first look, in under a minute: a fifth of MNIST on one and two workers.
name: quick
dataset: mnist
model: mlp
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
epochs: 3
batch_size: 64
train_samples: 12000
target_accuracy: 0.9
sweep:
  framework: [impl, torch]
  workers: [1, 2]
