"""Ways to damage a file. Random bytes seldom get past a parser, so most of these keep the syntax and spoil a value."""

import io
import json
import re
import struct
import zipfile

_NUMBERS = (0, 1, -1, 2, 3, 7, 0.5, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1, 10**30, 1e300)
_VALUES = (
    *(*_NUMBERS, float("nan"), float("inf"), None, True, False, [], {}, [[]], [0], [-1], [2**40, 0], [1] * 70, ["a"]),
    *("", "a", "12", "\0", "\ud800", "\x1b[2J", "../../outside", "/dev/zero", "a" * 5000, {"a": None}),
    *("int8", "bool", "float16", "uint64", "I64", "tokens", "steps", "logits", "next_token", "token_probs"),
    *(
        "attention_mask",
        "sequence",
        "positions",
        "layers.0.probs",
        "layers.0.k_cache",
        "layers.99.out",
        "weights.model.norm.weight",
    ),
    *("llama.cpp", "eval_callback", "printed", "llama_orch", "torch_modules", "by_value"),
    json.loads("[" * 300 + "]" * 300),
)
_KEYS = (
    *("call", "positions", "sequence", "step", "statistics", "cut", "op", "sources", "scale", "full_shape", "greedy"),
    *(
        "rank",
        "generated",
        "declared_type",
        "sizes_in_either_order",
        "engine",
        "precision",
        "metadata",
        "tokens",
        "stopped",
    ),
    *("sliding_window", "head_dim", "rope_scaling", "layer_types", "chat_template"),
)
_RUNS = (b" ", b"[", b"{", b"(", b"1", b"0.5 ", b"0.5,", b"\n", b"a:", b"[a] ", b"\0", b"\xff", b'{"a":')


def damaged(data, random):
    """One random change, of a kind that suits the content."""
    if random.random() < 0.25:
        return _bytes(data, random)
    if data.startswith(b"PK"):
        return _zip(data, random)
    if data.startswith(b"GGUF"):
        return _gguf(data, random)
    if data.startswith(b"\x93NUMPY"):
        return _npy(data, random)
    if data[8:9] == b"{" and not any(data[4:8]):
        stop = 8 + int.from_bytes(data[:8], "little")
        header = damaged(data[8:stop], random)
        return len(header).to_bytes(8, "little") + header + data[stop:]
    if b"\0" in data:
        return _bytes(data, random)
    return (random.random() < 0.8 and _json_text(data, random)) or _text(data, random)


def _bytes(data, random):
    # Headers lie at one end.
    near = min(int(random.expovariate(1 / 60)), len(data))
    start = random.choice([near, len(data) - near, random.randint(0, len(data))])
    stop = start + random.choice([1, 2, 4, 8, 64])
    number = (int(random.choice(_NUMBERS)) % 256 ** (stop - start)).to_bytes(stop - start, "little")
    middle = random.choice([None, b"", number, number, random.randbytes(stop - start), data[start:stop] * 2])
    return data[:start] if middle is None else data[:start] + middle + data[stop:]


def _text(data, random):
    words = list(re.finditer(rb"[0-9]+" if random.random() < 0.5 else rb"[^\s,]+|\n", data))
    if not words:
        return _bytes(data, random)
    word = random.choice(words)
    number, other = str(random.choice([*_NUMBERS, "nan", "9" * 5000])).encode(), random.choice(words)[0]
    run = random.choice(_RUNS) * random.choice([1, 60, 20_000]) + random.choice([b"", b"x"])
    return data[: word.start()] + random.choice([b"", number, number, other, word[0] + run]) + data[word.end() :]


def _json_text(data, random):
    """JSON, or one of its lines. None if it is neither."""
    for parts in ([data], data.split(b"\n")):
        index = random.choice([0, random.randrange(len(parts)), random.randrange(len(parts))])
        try:
            parts[index] = json.dumps(_json(json.loads(parts[index]), random)).encode()
        except (ValueError, RecursionError):
            continue
        return b"\n".join(parts)
    return None


def _json(value, random):
    if isinstance(value, str) and value.startswith('{"'):
        return json.dumps(_json(json.loads(value), random))
    if not value or not isinstance(value, list | dict) or random.random() < 0.1:
        return random.choice(_NUMBERS if isinstance(value, int | float) and random.random() < 0.5 else _VALUES)
    key, choice = random.choice(list(value) if isinstance(value, dict) else range(len(value))), random.random()
    if choice < 0.1:
        del value[key]
    elif choice < 0.25 and isinstance(value, dict):
        value[random.choice(_KEYS)] = random.choice(_VALUES)
    elif choice < 0.15:
        value.append(value[key])
    else:
        value[key] = _json(value[key], random)
    return value


def _npy(data, random):
    stop = data.index(b"\n") + 1
    header, body = data[10:stop], data[stop:]
    if body.startswith(b'{"'):  # the description that `convert` adds
        body = damaged(body, random)
        header = re.sub(rb"S[0-9]+", b"S%d" % len(body), header)
    elif b"<i8" in header and random.random() < 0.6:  # ids, masks and positions
        start, number = 8 * random.randrange(len(body) // 8), random.choice([0, 1, 2, 3, 9, -1, 2**30, 2**62])
        body = body[:start] + struct.pack("<q", number) + body[start + 8 :]
    elif random.random() < 0.5:
        shape = tuple(random.choice([0, 1, 1, 2, 4, -1, 2**40]) for _ in range(random.choice([0, 1, 2, 3, 4, 40])))
        header = re.sub(rb"\(.*\)", repr(shape).encode(), header)
    else:
        kind = random.choice([b"O", b">f4", b"<f2", b"<i4", b"<u8", b"|b1", b"<c8", b"<U1", b"|V2", b"|S0", b"<M8[s]"])
        header = re.sub(rb"(?<='descr': ')[^']*", kind, header)
    return data[:8] + struct.pack("<H", len(header)) + header + body


def _zip(data, random):
    """Packed again, so that the checksums hold."""
    source, output = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    names = source.namelist()
    victim = random.choice([names[0], names[-1], random.choice(names), random.choice(names)])
    with zipfile.ZipFile(output, "w", source.infolist()[0].compress_type) as archive:
        for name in names:
            archive.writestr(name, damaged(source.read(name), random) if name == victim else source.read(name))
    return output.getvalue()


def _gguf(data, random):
    """Spoils what follows a name: a key's type and value, or a tensor's sizes, type and offset."""
    names = [
        match.end()
        for match in re.finditer(rb"(?s)(.)\0{7}([a-z_]+\.[a-z_.0-9]+)", data[:200_000])
        if match[1][0] == len(match[2])
    ]
    start = random.choice(names)
    if data[start] in (4, 6) and random.random() < 0.4:  # another type of the same length
        return data[:start] + bytes([random.choice([4, 5, 6])]) + data[start + 1 :]
    start += random.choice([0, 4, 4, 4, 8, 12, 16, 20, 24])
    return data[:start] + struct.pack("<I", int(random.choice(_NUMBERS)) % 2**32) + data[start + 4 :]
