"""Episodes on record, and the figures that follow from them. Needs neither torch nor Ray."""
