"""What a user calls: search, resume, train, check and a run with its exports and report."""
