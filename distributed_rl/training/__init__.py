"""A training run: Ray actors and the driver that coordinates them."""
