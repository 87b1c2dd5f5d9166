"""Plays checkpoints under an exact protocol, and turns the scores into statistics."""
