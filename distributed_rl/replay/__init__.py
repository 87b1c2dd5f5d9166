"""Segments of experience, and the shards that hold and sample them."""
