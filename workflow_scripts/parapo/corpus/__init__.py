"""From documents to shards of fixed-length segments."""
