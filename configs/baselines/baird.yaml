# Off-policy training, bootstrapping and linear features diverge together, with or without sampling.
# LSTD on the same steps does not. Sutton and Barto (2018), figure 11.2.
algorithms: [td0, semi_gradient_dp, lstd]
env: Baird-v0
policy: [0, 1]
behaviour: [0.857142857, 0.142857143]
gamma: 0.99
alpha: 0.01
max_episode_steps: 1  # so that an episode is one step, or one sweep
episodes: 3000
