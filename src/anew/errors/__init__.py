"""What an error means. Nothing here does I/O, and protobuf loads on first use."""
