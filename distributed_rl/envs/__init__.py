"""Atari and Gymnasium environments behind one batch interface."""
