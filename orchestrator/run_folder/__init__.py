"""What a run stores, and which folder a spec belongs to."""
