"""``simvi-mo run --samples``: a study that is never in memory at once. `command.py` lists the stages."""
