# An agent with memory, for tasks that hide part of their state.
# R2D2 (Kapturowski et al. 2019): an LSTM, trained on sequences with stored state and burn-in.
# Its n-step returns are fitted to the task. docs/memory.md says where it differs from the paper.
network:
  memory: lstm
  value_rescaling: true
learner:
  optimizer: muon
  gamma: 0.997
replay:
  priority_exponent: 0.9
  importance_exponent: 0.6
  first_priority: max
