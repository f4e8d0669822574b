"""LoRA tasks that take under a minute each, and vary what Kohya's users vary."""
