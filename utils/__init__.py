"""Everything around a model. This package knows a model only through `preprocess/model_interface.py`."""
