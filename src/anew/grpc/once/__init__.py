"""Once-only RPCs: a key on every attempt, and a server that runs each key's handler at most once."""
