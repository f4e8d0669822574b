"""The demo's diffusion LoRA. It needs the extra ``images``, so it is imported only when used."""
