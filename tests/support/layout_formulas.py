"""Layouts as index formulas, sharing nothing with the product: each says where item (n, k) of [N, K] goes."""

import numpy as np


def scattered(formula):
    def move(items):
        (n, k), (N, K) = np.indices(items.shape), items.shape
        moved = np.zeros(items.size, items.dtype)
        moved[formula(n, k, N, K)] = items
        return moved.reshape(items.shape)

    return move


def on_bytes(move):
    return lambda items: move(items.view(np.uint8))


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def on_nibbles(move):
    def moved(packed):
        items = move(nibbles(packed))
        return items[:, 0::2] | items[:, 1::2] << 4

    return moved


def rows(formula):
    return scattered(lambda n, k, N, K: formula(n, N // 2) * K + k)


def pad(height, width):
    return lambda items: np.pad(items, ((0, -len(items) % height), (0, -items.shape[1] % width)))


def _tile(n, b, N, B):
    return n // 16 * 16 * B + b // 16 * 256 + n % 16 * 16 + b % 16


def _w4a16(n, k, N, K):
    t = _tile(n, k, N, K)
    return 8 * (t // 8) + 2 * (t % 4) + t % 8 // 4


def _four_rows(within):
    return on_nibbles(
        scattered(lambda n, k, N, K: n // 4 * 4 * K + k // 64 * 256 + n % 4 * 64 + 32 * (k // 32 % 2) + within(k))
    )


def hopper_bits(packed):
    places = [(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)]
    quads = packed.reshape(-1, 4).astype(np.uint32)
    return sum((quads[:, b] >> bit & 1) << places[b][bit % 4] + 16 * (bit // 4) for b in range(4) for bit in range(8))


def w4a8_scale(scales):
    f = 4 if scales.shape[1] * 128 % 512 == 0 else 1
    return scattered(lambda n, c, N, C: c // f * N * f + n * f + c % f)(scales)


def _sign_and_magnitude(codes):
    q = (codes.astype(int) ^ 8) - 8
    return np.where(q > 0, q, 8 - q).astype(np.uint8)


SWAP = rows(lambda n, half: (n + half) % (2 * half))
INTERLEAVE = rows(lambda n, half: 2 * (n % half) + n // half)
GU16 = rows(lambda n, half: 32 * (n % half // 16) + 16 * (n // half) + n % half % 16)
ROW32 = rows(lambda n, _: 32 * (n // 32) + 8 * (n % 4) + n % 32 // 4)
ROW16 = rows(lambda n, _: 16 * (n // 16) + 8 * (n % 2) + n % 16 // 2)

TILE = on_bytes(scattered(_tile))
MXS = scattered(
    lambda n, c, N, C: n // 32 * 32 * C + c // 8 * 256 + c % 4 * 64 + n % 16 * 4 + c // 4 % 2 * 2 + n // 16 % 2
)
QUARK = on_nibbles(scattered(lambda n, k, N, K: n * K + 8 * (k // 8) + k % 8 // 2 + 4 * (k % 2)))
W4A16 = on_nibbles(scattered(_w4a16))
W4A16_SCALE = scattered(lambda n, c, N, C: c // 2 * 2 * N + 2 * n + c % 2)

SF128 = scattered(lambda n, c, N, C: n // 128 * 128 * C + c // 4 * 512 + n % 32 * 16 + n % 128 // 32 * 4 + c % 4)
BLOCKK = on_bytes(scattered(lambda n, b, N, B: b // 128 * 128 * N + 128 * n + b % 128))
DEEPGEMM = scattered(lambda n, c, N, C: c // 4 * 4 * N + 4 * n + c % 4)
HOPPER_VALUE = scattered(
    lambda n, b, N, B: (
        (4 * (n // 16) + n % 8 // 2) * 4 * B + b // 32 * 128 + n % 2 * 64 + b % 4 * 16 + b % 32 // 4 * 2 + n // 8 % 2
    )
)
HOPPER_SCALE = scattered(
    lambda n, c, N, C: (
        (n // 256 * 8 + n // 16 % 8) * 32 * C + c // 2 * 64 + n // 128 % 2 * 32 + n % 8 * 4 + c % 2 * 2 + n // 8 % 2
    )
)

NZ8 = scattered(lambda n, k, N, K: n // 32 * 32 * K + 32 * k + n % 32)
NZ4 = on_nibbles(scattered(lambda n, k, N, K: n // 64 * 64 * K + 64 * k + n % 64))

WINT8 = scattered(
    lambda n, k, N, K: n // 2 * 2 * K + k // 64 * 128 + n % 2 * 64 + 16 * (k % 64 // 16) + 2 * (k % 8) + k // 8 % 2
)
WINT4 = _four_rows(lambda k: 8 * (k // 2 % 4) + 4 * (k % 2) + k // 8 % 4)
PADDLE_W4A8 = _four_rows(lambda k: 8 * (k // 4 % 4) + 2 * (k % 4) + k // 16 % 2)
PLUS_8 = on_nibbles(lambda codes: (codes + 8) % 16)
SIGN_AND_MAGNITUDE = on_nibbles(_sign_and_magnitude)
W4AFP8 = on_nibbles(scattered(lambda n, k, N, K: n * K + 64 * (k // 64) + 2 * (k % 32) + 1 - k // 32 % 2))
W4AFP8_SCALE = scattered(
    lambda n, c, N, C: n // 128 * 128 * C + 128 * c + 16 * (n % 128 // 16) + 2 * (n % 8) + n // 8 % 2
)
