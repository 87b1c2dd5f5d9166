# Semi-gradient SARSA on tiles. Values that start at 0 are optimistic, which is exploration enough.
# Sutton and Barto (2018), example 10.1.
algorithms: [sarsa]
env: MountainCar-v0
max_episode_steps: 10000
features: tiles
tiles: 8
tilings: 8
gamma: 1
alpha: 0.5
epsilon: 0
episodes: 500
