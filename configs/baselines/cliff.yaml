# Q-learning finds the shortest path and falls off it; SARSA allows for its own exploration.
# Sutton and Barto (2018), example 6.6.
algorithms: [sarsa, q_learning]
env: CliffWalking-v1
gamma: 1
alpha: 0.5
epsilon: 0.1
episodes: 500
seeds: 100
