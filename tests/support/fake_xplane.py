"""XPlane files and the HLO in them, written field by field with no protobuf library."""

import itertools

F32, BF16, INT8 = 11, 16, 2


def varint(number):
    data = bytearray()
    while number >= 128:
        data.append(number & 127 | 128)
        number >>= 7
    return bytes([*data, number])


def message(*fields):
    """Each field is a number and a value: an integer, text, bytes, or a list of those."""
    data = []
    for number, values in fields:
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, int):
                data += varint(number << 3), varint(value)
            else:
                value = value.encode() if isinstance(value, str) else value
                data += varint(number << 3 | 2), varint(len(value)), value
    return b"".join(data)


class Hlo:
    """A program. `add` appends an instruction to its entry computation, and returns its id."""

    def __init__(self):
        self._ids = itertools.count(1)
        self._entry, self._others = [], []

    def add(self, name, opcode, shape=(), operands=(), *fields, dtype=BF16, scope=""):
        number = next(self._ids)
        described = (1, name), (2, opcode), (3, message((2, dtype), (3, shape)))
        links = (7, message((2, scope))), (35, number), (36, operands)
        self._entry.append(message(*described, *links, *fields))
        return number

    def arrays(self, *shapes, dtype=BF16):
        return [self.add("p", "parameter", shape, dtype=dtype) for shape in shapes]

    def end_computation(self):
        """Makes the instructions so far a computation of their own, and returns its id."""
        number = next(self._ids)
        self._others.append(message((2, self._entry), (5, number)))
        self._entry = []
        return number

    def proto(self):
        entry = self.end_computation()
        return message((1, message((3, self._others), (6, entry))))


class Plane:
    def __init__(self, name, **stats):
        self._name, self._own_stats = name, stats
        self._stat_ids, self._metadata, self._lines = {}, {}, {}

    def _stat_id(self, name):
        return self._stat_ids.setdefault(name, len(self._stat_ids) + 1)

    def stats(self, stats):
        """Text is stored once, as the name of a stat, as XLA does."""
        encoded = []
        for name, value in stats.items():
            field = (4, value) if isinstance(value, int) else (6, value)
            if isinstance(value, str):
                field = 7, self._stat_id(value)
            encoded.append(message((1, self._stat_id(name)), field))
        return encoded

    def describe(self, name, **stats):
        """The id of the metadata that events of this name share."""
        if name not in self._metadata:
            self._metadata[name] = (
                len(self._metadata) + 1,
                message((2, name), (5, self.stats(stats))),
            )
        return self._metadata[name][0]

    def event(self, line, name, start_us, duration_us, **stats):
        times = (2, round(start_us * 1e6)), (3, round(duration_us * 1e6))
        self.add_encoded(
            line, message((4, message((1, self.describe(name)), *times, (4, self.stats(stats)))))
        )

    def add_encoded(self, line, events):
        self._lines.setdefault(line, []).append(events)

    def encode(self):
        lines = [
            message((2, name), (3, 5000)) + b"".join(events) for name, events in self._lines.items()
        ]
        own_stats = self.stats(self._own_stats)
        metadata = [message((1, number), (2, data)) for number, data in self._metadata.values()]
        names = [
            message((1, number), (2, message((2, name)))) for name, number in self._stat_ids.items()
        ]
        return message((2, self._name), (3, lines), (4, metadata), (5, names), (6, own_stats))


def tpu(number=0):
    return Plane(f"/device:TPU:{number}", device_type_string="TPU v6 Lite")


def h100(number=0):
    build = {"core_count": 132, "compute_cap_major": 9, "memory_size": 85 * 10**9}
    return Plane(f"/device:GPU:{number}", gpu_device_name="NVIDIA H100 80GB HBM3", **build)


def save(path, hlo, *planes):
    """The program is number 7."""
    programs = Plane("/host:metadata")
    programs.describe("jit_step(7)", **{"Hlo Proto": hlo.proto()})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for plane in (programs, *planes):
            file.write(message((1, plane.encode())))
    return path
