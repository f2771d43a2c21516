"""Self-regularization (Hyun et al., 2021): learning from restyled copies of the source."""
