"""What a search runs next, decided without Ray: the plan, the sampler and the ledger."""
