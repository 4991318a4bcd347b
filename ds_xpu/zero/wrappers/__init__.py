"""Our subclasses of DeepSpeed's optimizer wrappers. `../route.py` says which a job gets."""
