"""Policies, the one retry decision, and the thin drivers that ask it."""
