"""Queries, intervals and disclosure checks that several families of methods use."""
