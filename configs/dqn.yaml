# The default agent: the classic CNN with double Q, dueling, 3-step returns and prioritized replay.
# Its settings are the defaults, so there is nothing to set: `drl train dqn --print_config` lists them.
