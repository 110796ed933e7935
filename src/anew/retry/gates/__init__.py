"""The limits on load. Each is one file that implements `gate.Gate`."""
