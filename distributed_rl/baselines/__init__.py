"""Tabular and linear reinforcement learning, measured against exact answers."""
