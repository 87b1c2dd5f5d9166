# Ape-X, for a cluster with hundreds of workers.
# As in Horgan et al. (2018): one worker on each core, every environment with its own fixed ε, first
# priorities from the workers, and compressed replay in shard actors over the nodes.
total_steps: 500_000_000
learner:
  batch_size: 512
  n_step: 3
  target_period_updates: 2500
exploration:
  kind: ladder
workers:
  weights_period_updates: 50
replay:
  placement: actors
  capacity: 2_000_000
  min_steps: 50_000
  samples_per_step: 0.8
  priority_exponent: 0.6
  first_priority: worker
  segment_steps: 100
eval:
  period_steps: 10_000_000
