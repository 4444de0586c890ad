"""What a user starts: a run, a replay or a sweep."""
