# The default: double Q, dueling, 3 steps, prioritized replay.
# There is nothing to set: `drl train dqn --print_config` lists the defaults.
