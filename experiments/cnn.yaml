# A small convolutional network on MNIST, with plain SGD. docs/experiments.md lists every setting.
name: cnn
dataset: mnist
model: cnn
optimizer: {name: sgd, lr: 0.01}
epochs: 8
batch_size: 256
target_accuracy: 0.907
sweep:
  framework: [impl, torch]
  workers: [1, 2, 4]
