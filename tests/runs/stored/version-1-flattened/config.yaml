games:
- tests.toy_envs:Shelf-v0
held_out: []
seed: 0
run_dir: runs/stored
init_from: null
total_steps: 80
max_minutes: null
stop_at_return: null
address: null
mirror: null
log_period_seconds: 1.0
env:
  screen_size: 84
  grayscale: true
  frame_stack: 4
  frame_skip: 4
  sticky_actions: 0.25
  max_frames: 108000
  noop_max: 0
  terminal_on_life_loss: false
  full_action_space: false
  clip_rewards: null
network:
  trunk: cnn
  hidden: 8
  motion_gain: 1.0
  dueling: true
  two_streams: false
  layer_norm: true
  head: scalar
  noisy: false
  noisy_sigma: 0.5
  value_rescaling: false
  impala_width: 2
  impala_pool: 6
  impala_spectral_norm: true
  impala_layer_norm: false
  c51_atoms: 51
  c51_min: null
  c51_max: null
  quantiles: null
  iqn_cosines: 64
learner:
  batch_size: 16
  lr: 0.00025
  adam_epsilon: null
  gamma: 0.99
  n_step: 3
  double: true
  loss: squared
  quantile_kappa: 1.0
  munchausen: false
  munchausen_alpha: 0.9
  munchausen_tau: 0.03
  munchausen_policy: online
  max_grad_norm: 10.0
  target_period_updates: 20
  count: 1
  device: auto
  precision: auto
  cuda_graph: true
exploration:
  kind: annealed
  start: 1.0
  end: 0.01
  anneal_steps: 1000
  ladder_base: 0.4
  ladder_exponent: 7.0
workers:
  count: 1
  envs: 1
  threads: null
  weights_period_updates: 16
replay:
  capacity: 256
  min_steps: 16
  samples_per_step: 1.0
  priority_exponent: 0.5
  importance_exponent: 0.4
  first_priority: worker
  placement: auto
  shards: null
  segment_steps: null
checkpoint:
  period_minutes: 5.0
  keep: 3
  save_replay: true
cluster:
  cpus: null
  gpus: null
  start_timeout_seconds: 60.0
  call_timeout_seconds: 120.0
eval:
  period_steps: null
  episodes: 10
  epsilon: 0.001
  held_out: true
  tasks: 1
  wait_seconds: 60.0
wandb:
  mode: disabled
  project: distributed-rl
  entity: null
  group: null
  finish_timeout_seconds: 30.0
