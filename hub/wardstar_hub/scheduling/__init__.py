"""Scheduling and execution of analyses, on one replica or several."""
