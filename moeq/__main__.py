"""`python -m moeq`, which is how torchrun starts it."""

from moeq.cli import main

if __name__ == "__main__":
    main()
