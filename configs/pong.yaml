# `dqn`, set to solve Pong soon: small batches, a small replay, little exploration, and a first layer
# that favours what moves.
games: pong
total_steps: 2_000_000
network:
  motion_gain: 8
learner:
  batch_size: 64
exploration:
  anneal_steps: 50_000
replay:
  capacity: 200_000
  min_steps: 10_000
  samples_per_step: 4
