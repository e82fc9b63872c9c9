# Decoder norm × seed on Pets. Both `wandb sweep` and `python run.py sweep` read this file.
program: run.py
project: kireji
method: grid
metric:
  name: valid/mean_iou
  goal: maximize
parameters:
  experiment:
    value: unetr_pets_small
  model.norm:
    values: [batch, group, instance]
  seed:
    values: [0, 1, 2]
command:
  - ${interpreter}
  - ${program}
  - ${args}
