# The two best learning rates of sweeps/mnist.yaml, each with three seeds.
program: run.py
project: kireji
method: grid
parameters:
  experiment:
    value: vit_mnist
  optimizer.learning_rate:
    values: [0.0034, 0.0016]
  seed:
    values: [1, 2, 3]
command:
  - ${interpreter}
  - ${program}
  - --train.steps=400
  - --train.eval_every=80
  - --optimizer.warmup=0
  - ${args}
