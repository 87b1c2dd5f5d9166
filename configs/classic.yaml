# Textbook DQN: uniform replay, one-step targets, batch 32.
# From Mnih et al. (2015), with Adam as in Dopamine (Castro et al. 2018).
network:
  dueling: false
  layer_norm: false
learner:
  batch_size: 32
  lr: 6.25e-5
  lr_schedule: constant
  optimizer: adam
  zero_head: false
  adam_epsilon: 1.5e-4
  n_step: 1
  double: false
  loss: squared
  max_grad_norm: null
  target_period_updates: 2000
exploration:
  kind: annealed
  anneal_steps: 250_000
replay:
  samples_per_step: 8
  priority_exponent: 0
  importance_exponent: 0
