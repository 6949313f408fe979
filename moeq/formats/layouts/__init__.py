"""Layouts: the invertible pads, permutations and recodings between a plain array and its stored bytes."""
