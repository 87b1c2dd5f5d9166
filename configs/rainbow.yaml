# The default agent with C51, and noisy layers in place of ε.
# Rainbow (Hessel et al. 2018), with a fixed importance exponent as in Dopamine (Castro et al. 2018).
network:
  head: c51
  two_streams: true
  layer_norm: false
  noisy: true
learner:
  batch_size: 32
  lr: 6.25e-5
  lr_schedule: constant
  optimizer: adam
  zero_head: false
  adam_epsilon: 1.5e-4
  n_step: 3
  double: true
  target_period_updates: 2000
exploration:
  start: 0
  end: 0
replay:
  min_steps: 20_000
  samples_per_step: 8
  priority_exponent: 0.5
  importance_exponent: 0.5
  first_priority: max
