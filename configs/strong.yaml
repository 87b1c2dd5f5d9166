# The best score for each frame; meant for a GPU.
# Beyond The Rainbow (Clark et al. 2024): an IMPALA trunk, IQN, noisy layers and Munchausen targets.
# docs/agents.md lists where it differs from the paper.
network:
  trunk: impala
  head: iqn
  two_streams: true
  layer_norm: false
  noisy: true
learner:
  batch_size: 256
  lr: 1e-4
  lr_schedule: constant
  optimizer: adam
  zero_head: false
  gamma: 0.997
  n_step: 3
  double: false
  munchausen: true
  max_grad_norm: 10
  target_period_updates: 500
exploration:
  anneal_steps: 2_000_000
replay:
  min_steps: 200_000
  samples_per_step: 4
  priority_exponent: 0.2
  importance_exponent: 0.45
  first_priority: max
