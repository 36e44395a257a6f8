"""Predicting what plans cost by walking the real code without weights, and searching for the best."""
