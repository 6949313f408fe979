"""Putting a checkpoint on the Hub: what is sent, the model card, and the transfer."""
