"""Real values for keyed predictions, the alarm that they can raise, and what follows from it."""
