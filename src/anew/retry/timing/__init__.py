"""Clocks, waits, timeouts and cancellation, on asyncio, on trio and in threads."""
