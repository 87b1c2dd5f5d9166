# Monte Carlo against TD: TD's targets are biased by its first guess, but vary far less.
# Sutton and Barto (2018), example 6.2.
algorithms: [every_visit_mc, td0]
env: RandomWalk-v0
gamma: 1
alpha: [0.02, 0.05, 0.1]
initial_value: 0.5
episodes: 100
seeds: 100
