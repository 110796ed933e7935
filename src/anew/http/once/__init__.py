"""Once-only requests: an Idempotency-Key on every attempt, and an app that runs each key at most once."""
