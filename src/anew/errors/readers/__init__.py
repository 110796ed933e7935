"""One small reader for each library's errors. None of them imports its library.

A reader may raise on an error that is not what it seems, which then counts as saying nothing.
"""
