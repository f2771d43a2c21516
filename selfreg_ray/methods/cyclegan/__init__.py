"""ω-net CycleGAN (Kim and Park, 2018): changing an object and leaving its background."""
