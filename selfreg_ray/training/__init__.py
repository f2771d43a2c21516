"""The one training loop, with its devices and checkpoints. It knows nothing of Ray."""
