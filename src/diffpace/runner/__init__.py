"""Launches workers, loads models, and times, profiles and verifies them."""
