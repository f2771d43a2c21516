"""Active learning with privileged captions (Heo, Kim, On and Zhang)."""
