"""n-step returns, cut short where an episode ends."""

import numpy as np


def n_step_returns(
    reward: np.ndarray,
    terminal: np.ndarray,
    last: np.ndarray,
    start: np.ndarray,
    n_step: int,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each of the frames `start`: Σ γ^k r, the discount after it, and the frame it ends at.

    The first three are [envs, frames]: the reward on the way to a frame, whether no value lies
    beyond it, and whether its episode has no later frame. The results are [envs, starts].
    """
    shape = (len(reward), len(start))
    total = np.zeros(shape)
    discount = np.ones(shape)
    end = np.broadcast_to(start, shape)
    going = ~last[:, start]
    for ahead in range(1, n_step + 1):
        frame = start + ahead
        total += np.where(going, discount * reward[:, frame], 0)
        discount *= np.where(going, gamma * ~terminal[:, frame], 1)
        end = np.where(going, frame, end)
        going &= ~(terminal[:, frame] | last[:, frame])
    return total, discount, end
