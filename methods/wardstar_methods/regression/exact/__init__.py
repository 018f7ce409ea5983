"""Regression without noise, equal to the pooled fit."""
