"""What a project tells opcheck in `[tool.opcheck]`. Importing this does not import torch."""
