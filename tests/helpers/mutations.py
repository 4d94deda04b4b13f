"""The fuzzer's mutations: of raw bytes, of JSON values, and of the contents of gzip, zip and GLB containers."""

import copy
import gzip
import json
import struct

from .producers import make_glb, make_zip, read_zip, split_glb

DELETED = object()  # as a replacement, it removes the field or the item

_INTEGERS = [0, 1, -1, 2, 7, 255, 256, 65535, 10**5, 2**31 - 1, 2**31, 2**32 - 1, 99_999_999, 2**63, 10**400]
_FLOATS = [0.5, 3.0, 5e-324, 3e38, -1e308, float("nan"), float("inf")]
_STRINGS = ["", "x", "1", "../..", "\0", "\ud800", "a" * 5000]
_LISTS = [[], [[]], [None], ["x"], [{}], [0, 0, 0], [1, [2]]]
_OBJECTS = [{}, {"": {}}, {"0": 1}]
_REPLACEMENTS_BY_TYPE = [[DELETED], [None], [True, False], _INTEGERS, _FLOATS, _STRINGS, _LISTS, _OBJECTS]
ALL_REPLACEMENTS = [value for values in _REPLACEMENTS_BY_TYPE for value in values]
ONE_REPLACEMENT_PER_TYPE = [DELETED, None, True, 7, 0.5, "x", [None], {"0": 1}]

_MAX_MUTATED_SCALAR_COUNT = 2  # of one list, so that a codebook's 256 numbers do not outweigh the other fields
_TEXT_HEADER_SIZE = 2000
_RAW_MUTATION_PROBABILITY = 0.25  # for an input that has a structure
_MEMBER_MUTATION_PROBABILITY = 0.3


def _overwrite_span(data, offset, length, rng):
    data[offset : offset + length] = rng.randbytes(length)


def _overwrite_word(data, offset, length, rng):
    start = offset - offset % 4
    data[start : start + 4] = struct.pack("<I", rng.choice(_INTEGERS) % 2**32)


def _delete_span(data, offset, length, rng):
    del data[offset : rng.choice([offset + length, len(data)])]


def _repeat_span(data, offset, length, rng):
    data[offset:offset] = data[max(offset - 10 * length, 0) : offset] * rng.choice([1, 2, 50])


def _flip_bit(data, offset, length, rng):
    if offset < len(data):
        data[offset] ^= 1 << rng.randrange(8)


def _replace_text_word(data, offset, length, rng):
    words = bytes(data[:_TEXT_HEADER_SIZE]).split(b" ")
    index = rng.randrange(len(words))
    replacement = rng.choice([rng.choice(words), str(rng.choice(_INTEGERS)).encode()])
    _, newline, next_line = words[index].partition(b"\n")
    words[index] = replacement.partition(b"\n")[0] + newline + next_line
    data[:_TEXT_HEADER_SIZE] = b" ".join(words)


_BYTE_MUTATIONS = [_overwrite_span, _overwrite_word, _delete_span, _repeat_span, _flip_bit, *[_replace_text_word] * 2]


def mutate_bytes(data, rng):
    """Return `data` with one to six random changes."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        # Half of the changes fall in the first 700 bytes, where headers are.
        max_offset = min(len(data), rng.choice([60, 700, len(data), len(data)]))
        mutation = rng.choice(_BYTE_MUTATIONS)
        mutation(data, rng.randint(0, max_offset), rng.choice([1, 2, 4, 8, 30]), rng)
    return bytes(data)


def list_json_paths(value):
    """List the keys that lead to each value in a JSON document, starting with the empty path of the root."""
    keys = []
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        has_containers = any(isinstance(item, dict | list) for item in value)
        keys = range(len(value) if has_containers else min(len(value), _MAX_MUTATED_SCALAR_COUNT))
    return [(), *((key, *path) for key in keys for path in list_json_paths(value[key]))]


def replace_json_value(document, path, replacement):
    """Return a copy of `document` with `replacement` at `path`."""
    if not path:
        return None if replacement is DELETED else replacement
    key, *remaining_path = path
    document = copy.copy(document)
    if replacement is DELETED and not remaining_path:
        del document[key]
    else:
        document[key] = replace_json_value(document[key], remaining_path, replacement)
    return document


def _get_index_name(members):
    return "lod-meta.json" if "lod-meta.json" in members else "meta.json"


def extract_json(name, data):
    """Return the JSON document in the input called `name`, or None if its format has none."""
    if name.endswith((".json", ".jsonl")):
        return json.loads(data)
    if name.endswith(".glb"):
        return split_glb(data)[0]
    if name.endswith(".sog"):
        members = read_zip(data)
        return json.loads(members[_get_index_name(members)])
    return None


def embed_json(name, data, document):
    """Return the input called `name`, with `document` in place of its JSON."""
    if name.endswith(".glb"):
        return make_glb(document, split_glb(data)[1])
    text = json.dumps(document).encode()
    if name.endswith(".sog"):
        members = read_zip(data)
        return make_zip(members | {_get_index_name(members): text})
    return text


def mutate_input(name, data, rng):
    """Return a random mutation of an input. Most are inside its container, since a checksum stops the others."""
    if rng.random() < _RAW_MUTATION_PROBABILITY:
        return mutate_bytes(data, rng)
    if data.startswith(b"\x1f\x8b"):
        return gzip.compress(mutate_bytes(gzip.decompress(data), rng), compresslevel=1)
    if name.endswith(".sog") and rng.random() < _MEMBER_MUTATION_PROBABILITY:
        members = read_zip(data)
        member_name = rng.choice(list(members))
        return make_zip(members | {member_name: mutate_input(member_name, members[member_name], rng)})
    if name.endswith(".ksplat"):  # its section header follows 4 KB of padding
        return data[:4096] + mutate_bytes(data[4096:], rng)
    document = extract_json(name, data)
    if document is None:
        return mutate_bytes(data, rng)
    for _ in range(rng.choice([1, 1, 1, 2])):
        replacement = rng.choice(rng.choice(_REPLACEMENTS_BY_TYPE))
        document = replace_json_value(document, rng.choice(list_json_paths(document)), replacement)
    return embed_json(name, data, document)


def iterate_json_mutations(name, data, replacements):
    """Yield a description and an input for each of `replacements` at each value of the input's JSON."""
    document = extract_json(name, data)
    if document is None:
        return
    for path in list_json_paths(document):
        for replacement in replacements:
            description = f"{list(path)} deleted" if replacement is DELETED else f"{list(path)} = {replacement!r:.30}"
            yield description, embed_json(name, data, replace_json_value(document, path, replacement))
