"""The comparisons with the source that need no text: every quantized weight, and each expert's output."""
