"""Custom PyTorch models.

Only `packing` and `sandbox_worker` lead to an import of torch, so the hub does not need it.
"""
