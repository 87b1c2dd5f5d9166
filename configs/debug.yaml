# Stacks on any other preset, and ends in seconds.
total_steps: 2000
log_period_seconds: 1
learner:
  batch_size: 16
  target_period_updates: 20
exploration:
  anneal_steps: 1000
workers:
  count: 1
replay:
  capacity: 5000
  min_steps: 200
  samples_per_step: 1
eval:
  period_steps: null
