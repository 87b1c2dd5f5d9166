# The best Atari score in minutes, on any game.
# A small network, trained with Muon as a classifier over returns. docs/scores.md has its results.
total_steps: 500_000
network:
  hidden: 256
  cnn_last_filters: 32
  motion_gain: 8
  head: hl_gauss
learner:
  batch_size: 128
  optimizer: muon
  lr: 2e-3
  lr_schedule: linear
  weight_decay: 0.1
  zero_head: true
  shift_pixels: 2
  double: false
  target_period_updates: 50
exploration:
  anneal_steps: 20_000
replay:
  capacity: 500_000
  min_steps: 5000
  samples_per_step: 4
  first_priority: max
