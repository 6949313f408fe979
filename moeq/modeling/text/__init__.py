"""Text for calibration and verify: from a file, through the chat template and the tokenizer, to windows of tokens."""
