"""Linux-only code that runs in the sandboxed child and in its supervising process."""
