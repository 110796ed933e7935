"""The protobuf messages that we read and write, loaded on first use."""

from functools import cache
from types import SimpleNamespace
from typing import Any


@cache
def load_messages() -> SimpleNamespace:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from google.protobuf.message import DecodeError
    from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
    from google.rpc.status_pb2 import Status

    pool = descriptor_pool.DescriptorPool()  # Private, because a user's TensorFlow registers the same names.
    kinds = descriptor_pb2.FieldDescriptorProto

    def define(name: str, *, repeated: bool = False, **fields: tuple[int, Any]) -> Any:
        """A field is its number, and a scalar type's name or a message defined here."""
        file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", package="anew", syntax="proto3")
        message = file.message_type.add(name=name)
        label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number, label=label)
            if isinstance(kind, str):
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            else:
                file.dependency.append(kind.DESCRIPTOR.file.name)
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind.DESCRIPTOR.full_name}"
        pool.AddSerializedFile(file.SerializeToString())
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"anew.{name}"))

    job, task, reported = (1, "string"), (2, "int32"), (3, "bool")
    source = define("Task", job=job, task=task)
    # The wire form of map<string, bytes>. With bytes keys, one that is not UTF-8 spoils no other entry.
    entry = define("Entry", key=(1, "bytes"), value=(2, "bytes"))
    return SimpleNamespace(
        # The LEGACY and TENSORFLOW layouts use different field numbers, so one message holds both.
        Coordination=define(
            "Coordination", job=job, task=task, is_reported_error=reported, source=(4, source)
        ),
        Xla=define("Xla", is_reported_error=reported, task=(4, "int32")),
        Barrier=define("Barrier", barrier_id=(1, "string"), counter=(2, "int64")),
        PayloadMap=define("PayloadMap", repeated=True, entries=(1, entry)),
        parts=(source, entry),  # protobuf 4.22 crashes on a field whose class has been collected.
        RpcStatus=Status,
        ErrorInfo=ErrorInfo,
        RetryInfo=RetryInfo,
        DecodeError=DecodeError,
    )
