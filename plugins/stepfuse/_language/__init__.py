"""What a rule is written in. Nothing here knows of optimizers or of how a rule is run."""
