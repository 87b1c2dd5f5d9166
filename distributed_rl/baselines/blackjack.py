"""The transition table of Gymnasium's Blackjack, which deals from an infinite deck.

A natural looks like any other soft 21 but may pay differently, so it is a state of its own.
"""

from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np

from distributed_rl.baselines.problems import TableEntry, Transitions

OBSERVATIONS = 32 * 11 * 2  # the player's sum, the dealer's card, a usable ace
CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
STICK = 0
HIT = 1
Hand = tuple[int, bool]  # its sum, and whether an ace counts as 11 in it


def add(hand: Hand, card: int) -> Hand:
    total, is_soft = hand
    hard_total = total - 10 + card if is_soft else total + card  # every ace counts as 1
    has_ace = is_soft or card == 1
    if has_ace and hard_total <= 11:
        return hard_total + 10, True
    return hard_total, False


@cache
def dealer_scores(hand: Hand) -> dict[int, float]:
    """The probability of each final score, 0 for a bust, for a dealer who sticks on 17."""
    total, _ = hand
    if total > 21:
        return {0: 1.0}
    if total >= 17:
        return {total: 1.0}
    scores: dict[int, float] = defaultdict(float)
    for card, probability in CARDS.items():
        for score, onward in dealer_scores(add(hand, card)).items():
            scores[score] += probability * onward
    return scores


def number(hand: Hand, showing: int, natural: bool = False) -> int:
    """The state's number. Naturals come after all the states that are observations."""
    if natural:
        return OBSERVATIONS + showing - 1
    total, is_soft = hand
    return (total * 11 + showing) * 2 + int(is_soft)


def stick(state: int, total: int, showing: int, sab: bool, bonus: bool) -> list[TableEntry]:
    natural = state >= OBSERVATIONS
    rewards: dict[float, float] = defaultdict(float)
    for hidden, probability in CARDS.items():
        dealer = add(add((0, False), showing), hidden)
        for score, onward in dealer_scores(dealer).items():
            reward = float(np.sign(total - score))
            if natural and sab and dealer[0] != 21:
                reward = 1.0
            elif natural and bonus and not sab and reward == 1:
                reward = 1.5
            rewards[reward] += probability * onward
    return [(probability, state, reward, True) for reward, probability in rewards.items()]


def hit(hand: Hand, showing: int) -> list[TableEntry]:
    entries = []
    for card, probability in CARDS.items():
        new_hand = add(hand, card)
        is_bust = new_hand[0] > 21
        reward = -1.0 if is_bust else 0.0
        entries.append((probability, number(new_hand, showing), reward, is_bust))
    return entries


def blackjack_table(sab: bool, bonus: bool) -> tuple[Transitions, np.ndarray, np.ndarray]:
    """The transitions, the probability of being dealt each state, and each one's observation."""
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
        state = number(hand, showing, natural=hand[0] == 21)
        starts[state] += CARDS[first] * CARDS[second] * CARDS[showing]
    return table, starts, rows
