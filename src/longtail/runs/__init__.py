"""What is on disk. The trainer writes it and the predictor reads it, and they share no more."""
