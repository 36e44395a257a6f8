"""What `apply` does to a model: one file a technique, put in order by `apply.py`."""
