"""The worker, the learner and their networks and losses. Nothing here knows of Ray."""
