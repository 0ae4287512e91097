"""Every op, written once on raw arrays with its gradients beside it. See `op.py` for the form."""
