"""The way in from PyTorch. `api.py` does not need PyTorch, and `importing.py` shows the whole way."""
