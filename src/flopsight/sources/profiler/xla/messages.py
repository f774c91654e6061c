"""The fields that are read of XLA's protocol buffers, by their numbers in its `.proto` files."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field's number and type. `*` marks one that repeats. Names are read as bytes.
_MESSAGES = {
    # tsl/profiler/protobuf/xplane.proto. A map is a list of entries with a key and a value.
    "Line": {"name": "2 bytes", "timestamp_ns": "3 int64", "events": "4 *Event"},
    "Event": {
        "metadata_id": "1 int64",
        "offset_ps": "2 int64",
        "duration_ps": "3 int64",
        "stats": "4 *bytes",
    },
    # Where a message is declared not to repeat, all of its kind merge into one. That has a column
    # of each field's values, which is far faster to read than each event by itself.
    "LineOfColumns": {"events": "4 EventColumns"},
    "EventColumns": {
        "metadata_id": "1 *int64",
        "offset_ps": "2 *int64",
        "duration_ps": "3 *int64",
        "stats": "4 *bytes",
    },
    "LineOfStatIds": {"events": "4 EventStatIds"},
    "EventStatIds": {"stats": "4 StatIds"},
    "StatIds": {"metadata_id": "1 *int64"},
    # Several stats that are joined end to end read as one, with all of their values.
    "StatValues": {"unsigned": "3 *uint64", "signed": "4 *int64"},
    "Stat": {
        "metadata_id": "1 int64",
        "real": "2 double",
        "unsigned": "3 uint64",
        "signed": "4 int64",
        "text": "5 bytes",
        "data": "6 bytes",
        "reference": "7 uint64",
    },
    "MetadataEntry": {"key": "1 int64", "value": "2 Metadata"},
    "Metadata": {"name": "2 bytes", "display_name": "4 bytes", "stats": "5 *bytes"},
    "StatNameEntry": {"key": "1 int64", "value": "2 StatName"},
    "StatName": {"name": "2 bytes"},
    # xla/service/hlo.proto and xla/xla_data.proto
    "Hlo": {"module": "1 Module"},
    "Module": {"computations": "3 *Computation", "entry_id": "6 int64"},
    "Computation": {"instructions": "2 *Instruction", "id": "5 int64", "root_id": "6 int64"},
    "Instruction": {
        "name": "1 bytes",
        "opcode": "2 bytes",
        "shape": "3 Shape",
        "metadata": "7 OpMetadata",
        "literal": "8 Literal",
        "parameter_number": "9 int64",
        "window": "15 Window",
        "convolution_axes": "16 ConvolutionAxes",
        "target": "28 bytes",
        "dot_axes": "30 DotAxes",
        "id": "35 int64",
        "operand_ids": "36 *int64",
        "called_ids": "38 *int64",
        "backend_config": "43 bytes",
        "direction": "63 bytes",
        "ragged_dot_axes": "90 RaggedDotAxes",
    },
    "Shape": {"element_type": "2 int32", "sizes": "3 *int64", "parts": "4 *Shape"},
    "OpMetadata": {"op_name": "2 bytes"},
    "Literal": {"truths": "2 *bool"},
    "DotAxes": {"rhs_contracted": "2 *int64", "rhs_batch": "4 *int64"},
    "RaggedDotAxes": {"dot_axes": "1 DotAxes", "rhs_group": "3 *int64"},
    "ConvolutionAxes": {
        "kernel_input": "3 int64",
        "kernel_spatial": "6 *int64",
        "output_batch": "9 int64",
        "output_feature": "10 int64",
        "input_spatial": "11 *int64",
        "output_spatial": "12 *int64",
    },
    "Window": {"axes": "1 *WindowAxis"},
    "WindowAxis": {
        "size": "1 int64",
        "stride": "2 int64",
        "padding_low": "3 int64",
        "kernel_dilation": "5 int64",
        "input_dilation": "6 int64",
        "is_reversed": "7 bool",
    },
}


def _message_classes() -> dict[str, Any]:
    fields = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="xla.proto")
    for message_name, declared in _MESSAGES.items():
        message = schema.message_type.add(name=message_name)
        for name, declaration in declared.items():
            number, kind = declaration.split()
            label = fields.LABEL_REPEATED if kind.startswith("*") else fields.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            kind = kind.removeprefix("*")
            if kind in _MESSAGES:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(fields, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }


_CLASSES = _message_classes()


def parse(message_name: str, data: bytes | memoryview) -> Any:
    """Raises protobuf's `DecodeError`."""
    return _CLASSES[message_name].FromString(bytes(data))


def text(name: bytes) -> str:
    return name.decode(errors="replace")
