# A search for W&B's own agents. Each trial is one `drl train`, in a new folder under runs/.
#   wandb sweep configs/sweeps/pong.yaml
#   wandb agent ENTITY/distributed-rl/SWEEP_ID
project: distributed-rl
name: pong
program: distributed_rl
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - pong
  - --total_steps=500000
  - --checkpoint.save_replay=false
  - ${args}
method: bayes
run_cap: 30
metric:
  name: charts/recent_return
  goal: maximize
parameters:
  learner.lr:
    distribution: log_uniform_values
    min: 5.0e-5
    max: 1.0e-3
  learner.n_step:
    values: [1, 3, 5]
  learner.target_period_updates:
    values: [100, 250, 1000]
  learner.max_grad_norm:
    values: [10, null]
  network.layer_norm:
    values: [true, false]
