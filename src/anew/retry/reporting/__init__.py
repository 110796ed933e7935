"""What people and outer layers are told: events, the log, and the note and record on an error."""
