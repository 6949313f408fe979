"""The commands of the command line. Each declares its flags, calls one function, and prints."""
