"""Running the op in a process that it is free to crash. `worker.py` is the way in."""
