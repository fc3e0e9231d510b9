"""The checks. Each is one file with a subclass of `base.Check`, and is listed in `registry.py`."""
