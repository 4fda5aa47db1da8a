"""What a run settles before it trains: where it starts from, and where its replay lives."""
