"""Enrolment of a node and diagnosis of its setup."""
