"""The way in from TensorFlow. `api.py` needs no TensorFlow, and `importing.py` shows the whole way."""
