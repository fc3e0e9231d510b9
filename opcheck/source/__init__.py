"""Writing Python: repro scripts, spec files, and the lines that find a user's op again in another process."""
