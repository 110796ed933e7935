"""What must not be repeated: effects, and input that has been spent."""
