"""Estimators that measure the slope of the loss along random directions: Q-RGE2 in three forms, Q-RGE1 and MeZO."""
