"""The closed-form stage before training: components, identity groups and the directions of the surroundings."""
