"""The client side: channels and interceptors whose calls are retried."""
