# Strategies that send less, on emulated links of three speeds. docs/strategies.md describes them.
name: compression
dataset: mnist
model: mlp
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
epochs: 3
batch_size: 64
workers: 2
target_accuracy: 0.96
sweep:
  framework: [impl, torch]
  strategy:
    - ddp
    - fp16
    - {name: topk, ratio: 0.01}
    - {name: powersgd, rank: 4}
    - {name: local_sgd, period: 16}
    - {name: local_sgd, period: 16, outer: {name: sgd, lr: 0.7, momentum: 0.9, nesterov: true}}
  link:
    - none
    - {mbit_per_s: 10000, latency_ms: 0.2}
    - {mbit_per_s: 1000, latency_ms: 0.2}
    - {mbit_per_s: 100, latency_ms: 0.2}
