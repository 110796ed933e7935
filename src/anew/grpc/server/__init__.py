"""The server side: statuses for exceptions, deadlines, and scripted faults."""
