"""The kernel's FLAC decoder, against libsndfile."""

import io

import numpy as np
import pytest
import soundfile
from support.effort import examples
from support.sounds import encoded, reference, signal, sound

from ladle import EncodedAudio, _native

FIXED = [[], [1], [2, -1], [3, -3, 1], [4, -6, 4, -1]]


def by_kernel(data, shape):
    """Return the waveform, or None if the kernel declines the file."""
    out = np.full((shape[0] + 1, shape[1]), np.float32(7))
    decoded = _native.kernel.decode_flac(data, out[:-1])
    assert (out[-1] == 7).all()
    return out[:-1] if decoded else None


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
@pytest.mark.parametrize("level", [0, 0.6, 1])
def test_what_libflac_writes(subtype, level):
    tone, noise = signal(9000, 2), np.random.default_rng(0).uniform(-1, 1, (5000, 2))
    alike = tone[:, :1] + 0.01 * tone
    waveform = np.concatenate([tone, 0 * tone, noise, alike / 2, np.round(tone * 16) / 16])
    for own in (waveform, waveform[:, :1], waveform[:5, [0, 1, 0]]):
        data = encoded(own, 44_101, format="FLAC", subtype=subtype, compression_level=level)
        assert np.array_equal(by_kernel(data, own.shape), reference(data, mono=False))


def bits(value, count):
    return format(int(value) % 2**count, f"0{count}b") if count else ""


def packed(text):
    text += "0" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8)


def crc(data, width, polynomial):
    value = 0
    for byte in data:
        value ^= byte << width - 8
        for _ in range(8):
            value = (value << 1 ^ polynomial * (value >> width - 1)) % 2**width
    return value.to_bytes(width // 8)


def subframe(values, depth, rng):
    """Spell some samples in one of the ways that the format allows, however wasteful."""
    wasted = 2 if not (values % 4).any() else 0
    values, depth = (values >> wasted).tolist(), depth - wasted
    kind = int(rng.choice([1, 8, 9, 10, 11, 12, *rng.integers(32, 64, 6)]))
    text = bits(kind, 7) + ("101" if wasted else "0")
    if kind == 1:
        return text + "".join(bits(value, depth) for value in values)
    weights = FIXED[kind - 8] if kind < 32 else rng.integers(-(2**14), 2**14, kind - 31).tolist()
    order, shift = len(weights), 15 * (kind >= 32)
    text += "".join(bits(value, depth) for value in values[:order])
    if kind >= 32:
        text += bits(14, 4) + bits(shift, 5) + "".join(bits(weight, 15) for weight in weights)
    halvings, each = (1, len(values) // 2) if len(values) % 2 == 0 else (0, len(values))
    text += bits(1, 2) + bits(halvings, 4)
    for start in range(0, len(values), each):
        residuals = [
            values[at] - (sum(w * values[at - 1 - back] for back, w in enumerate(weights)) >> shift)
            for at in range(max(start, order), start + each)
        ]
        width = max((abs(residual).bit_length() + 1 for residual in residuals), default=0)
        if rng.random() < 0.3:
            text += bits(31, 5) + bits(width, 5) + "".join(bits(one, width) for one in residuals)
            continue
        # Up to 128 zeros come before a code's low bits, which is more than a word holds.
        low = max(0, width - int(rng.integers(8)))
        folded = (2 * one if one >= 0 else -2 * one - 1 for one in residuals)
        text += bits(low, 5) + "".join("0" * (one >> low) + "1" + bits(one, low) for one in folded)
    return text


def unusual_flac(rng):
    """Return the header and the blocks, less their checksums, of a file with blocks of any size."""
    depth, blocks, done = int(rng.choice([8, 16, 24])), [], 0
    for size in rng.integers(64, 100, 4).tolist():
        left, right = rng.integers(-(2 ** (depth - 1)), 2 ** (depth - 1), (2, size))
        left, layout = left & -int(rng.choice([1, 4])), int(rng.choice([1, 8, 9, 10]))
        side = left - right, depth + 1
        pairs = {
            8: [(left, depth), side],
            9: [side, (right, depth)],
            10: [((left + right) >> 1, depth), side],
        }
        head = bytes([0xFF, 0xF9, 0x60, layout << 4]) + chr(done).encode() + bytes([size - 1])
        channels = pairs.get(layout, [(left, depth), (right, depth)])
        blocks.append(
            head + crc(head, 8, 7) + packed("".join(subframe(*one, rng) for one in channels))
        )
        done += size
    facts = bits(64, 16) + bits(100, 16) + bits(0, 48) + bits(8000, 20) + bits(1, 3)
    return b"fLaC\x80\0\0\x22" + packed(facts + bits(depth - 1, 5) + bits(done, 36)) + bytes(
        16
    ), blocks


def assembled(head, blocks):
    return head + b"".join(block + crc(block, 16, 0x8005) for block in blocks)


def test_what_only_other_encoders_write():
    rng = np.random.default_rng(0)
    for _ in range(examples(25)):
        data = assembled(*unusual_flac(rng))
        wanted = reference(data, mono=False)
        assert np.array_equal(by_kernel(data, wanted.shape), wanted)


def test_a_changed_block_with_a_right_checksum_is_declined_or_decoded_alike():
    rng, decoded = np.random.default_rng(1), 0
    for _ in range(examples(10)):
        head, blocks = unusual_flac(rng)
        shape = soundfile.info(io.BytesIO(assembled(head, blocks))).frames, 2
        for _ in range(12):
            block = bytearray(blocks[0])
            block[rng.integers(7, rng.choice([12, len(block)]))] ^= 1 << rng.integers(8)
            data = assembled(head, [bytes(block), *blocks[1:]])
            if (waveform := by_kernel(data, shape)) is not None:
                assert np.array_equal(waveform, reference(data, mono=False))
                decoded += 1
    assert decoded


def test_damage_is_declined():
    data = sound("flac", 9000)
    assert by_kernel(data, (9000, 1)) is not None
    assert all(by_kernel(data, (frames, 1)) is None for frames in (0, 4096, 8999, 9001))
    assert all(by_kernel(data[:size], (9000, 1)) is None for size in [*range(120), len(data) - 1])
    for place in range(90, len(data), 53):
        assert (
            by_kernel(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :], (9000, 1))
            is None
        )


def test_without_the_kernel(monkeypatch):
    audio = EncodedAudio(sound("flac", channels=2), rate=8000)
    with_kernel = audio.decode()
    monkeypatch.setattr(_native, "kernel", None)
    assert np.array_equal(audio.decode(), with_kernel)
