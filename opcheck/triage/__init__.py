"""From a failure to a finding, an assumption or a limit. `investigate.py` has the steps."""
