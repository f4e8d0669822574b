"""The diffusion tasks, their contenders, and the scoring of their samples."""
