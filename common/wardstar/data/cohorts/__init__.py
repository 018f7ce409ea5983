"""Selection, derivation and encoding of the cohort that a method's steps read."""
