# The values of sticking on 20 or 21, as sample means. Sutton and Barto (2018), figure 5.1.
algorithms: [first_visit_mc]
env: Blackjack-v1
policy: stick_20
gamma: 1
alpha: 1
alpha_decay: 1
episodes: [10000, 500000]
