"""The transition table of Gymnasium's Blackjack, which deals from an infinite deck.

A natural looks like any other soft 21 but may pay differently, so it is a state of its own.
"""

from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np

from distributed_rl.baselines.problems import Outcome, Transitions

OBSERVATIONS = 32 * 11 * 2  # the player's sum, the dealer's card, a usable ace
CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
STICK, HIT = 0, 1
Hand = tuple[int, bool]  # its sum, and whether an ace counts as 11 in it


def add(hand: Hand, card: int) -> Hand:
    total, soft = hand
    hard = total - 10 * soft + card
    usable = (soft or card == 1) and hard <= 11
    return hard + 10 * usable, usable


@cache
def dealer_scores(hand: Hand) -> dict[int, float]:
    """The chance of each final score, 0 for a bust, for a dealer who sticks on 17."""
    if hand[0] >= 17:
        return {hand[0] if hand[0] <= 21 else 0: 1.0}
    scores: dict[int, float] = defaultdict(float)
    for card, chance in CARDS.items():
        for score, onward in dealer_scores(add(hand, card)).items():
            scores[score] += chance * onward
    return scores


def number(hand: Hand, showing: int, natural: bool = False) -> int:
    return OBSERVATIONS + showing - 1 if natural else (hand[0] * 11 + showing) * 2 + hand[1]


def stick(state: int, total: int, showing: int, sab: bool, bonus: bool) -> list[Outcome]:
    natural = state >= OBSERVATIONS
    rewards: dict[float, float] = defaultdict(float)
    for hidden, chance in CARDS.items():
        dealer = add(add((0, False), showing), hidden)
        for score, onward in dealer_scores(dealer).items():
            reward = float((total > score) - (total < score))
            if natural and sab and dealer[0] != 21:
                reward = 1.0
            elif natural and bonus and not sab and reward == 1:
                reward = 1.5
            rewards[reward] += chance * onward
    return [(chance, state, reward, True) for reward, chance in rewards.items()]


def hit(hand: Hand, showing: int) -> list[Outcome]:
    hands = [(chance, add(hand, card)) for card, chance in CARDS.items()]
    return [
        (chance, number(new, showing), -float(new[0] > 21), new[0] > 21) for chance, new in hands
    ]


def blackjack_table(sab: bool, bonus: bool) -> tuple[Transitions, np.ndarray, np.ndarray]:
    """The transitions, each state's chance of being dealt, and the observation that it shows."""
    rows = np.arange(OBSERVATIONS + 10)
    table: Transitions = {
        state: {action: [(1.0, state, 0.0, True)] for action in (STICK, HIT)}
        for state in range(len(rows))
    }
    hands = [(total, False) for total in range(4, 22)] + [(total, True) for total in range(12, 22)]
    for hand, showing, natural in product(hands, CARDS, (False, True)):
        if not natural or hand == (21, True):
            state = number(hand, showing, natural)
            rows[state] = number(hand, showing)
            table[state][STICK] = stick(state, hand[0], showing, sab, bonus)
            table[state][HIT] = hit(hand, showing)
    starts = np.zeros(len(rows))
    for first, second, showing in product(CARDS, repeat=3):
        hand = add(add((0, False), first), second)
        starts[number(hand, showing, hand[0] == 21)] += (
            CARDS[first] * CARDS[second] * CARDS[showing]
        )
    return table, starts, rows
