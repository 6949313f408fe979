"""The whole-model pass: a checkpoint and its source side by side on real text, for KL and perplexity."""
