"""What a run stores, and how outputs are compared. Imports no torch."""
