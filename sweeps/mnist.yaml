# A Bayesian search over a short vit_mnist run. Both `wandb sweep` and `python run.py sweep` read this file.
program: run.py
project: kireji
method: bayes
run_cap: 12
metric:
  name: valid/accuracy
  goal: maximize
early_terminate:
  type: hyperband
  min_iter: 1
  eta: 2
parameters:
  experiment:
    value: vit_mnist
  optimizer.learning_rate:
    distribution: log_uniform_values
    min: 1.0e-5
    max: 1.0e-1
  optimizer.warmup:
    distribution: q_uniform
    min: 0.0
    max: 0.5
    q: 0.05
command:
  - ${interpreter}
  - ${program}
  - --train.steps=400
  - --train.eval_every=80
  - ${args}
