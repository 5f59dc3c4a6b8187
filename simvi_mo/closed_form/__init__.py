"""What needs no training: components, identity groups, the directions of the surroundings and the niche axes."""
