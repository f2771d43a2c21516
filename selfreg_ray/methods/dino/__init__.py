"""Curriculum DINO (Yoon and Lee): self-distillation whose local crops shrink in stages."""
