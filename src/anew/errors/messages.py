"""The protobuf messages that we read and write. Import this module inside functions only.

TensorFlow's messages live in a private pool, because a user's TensorFlow registers the same names.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status as RpcStatus

__all__ = [
    "Barrier",
    "Coordination",
    "DecodeError",
    "ErrorInfo",
    "PayloadMap",
    "RetryInfo",
    "RpcStatus",
    "Xla",
]

_Field = descriptor_pb2.FieldDescriptorProto
_pool = descriptor_pool.DescriptorPool()


def _message(name: str, *, repeated: bool = False, **fields: tuple[int, Any]) -> Any:
    """Define a message. A field is its number, and a scalar type or a message defined here."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", package="anew", syntax="proto3")
    message = file.message_type.add(name=name)
    label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    for field_name, (number, kind) in fields.items():
        field = message.field.add(name=field_name, number=number, label=label)
        if isinstance(kind, type):
            descriptor = kind.DESCRIPTOR  # type: ignore[attr-defined]
            file.dependency.append(descriptor.file.name)
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{descriptor.full_name}"
        else:
            field.type = kind
    _pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"anew.{name}"))


_Task = _message("Task", job=(1, _Field.TYPE_STRING), task=(2, _Field.TYPE_INT32))

# The LEGACY and TENSORFLOW layouts use different field numbers, so one message holds both.
Coordination = _message(
    "Coordination",
    job=(1, _Field.TYPE_STRING),
    task=(2, _Field.TYPE_INT32),
    is_reported_error=(3, _Field.TYPE_BOOL),
    source=(4, _Task),
)
Xla = _message("Xla", is_reported_error=(3, _Field.TYPE_BOOL), task=(4, _Field.TYPE_INT32))
Barrier = _message("Barrier", barrier_id=(1, _Field.TYPE_STRING), counter=(2, _Field.TYPE_INT64))

# The wire form of map<string, bytes>. With bytes keys, one key that is not UTF-8 spoils no other entry.
_Entry = _message("Entry", key=(1, _Field.TYPE_BYTES), value=(2, _Field.TYPE_BYTES))
PayloadMap = _message("PayloadMap", repeated=True, entries=(1, _Entry))
