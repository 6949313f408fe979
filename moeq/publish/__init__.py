"""`moeq upload`: the choice of files, the model card, and the transfer to the Hub. `upload.py` is the way in."""
