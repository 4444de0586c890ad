"""Makes protobuf classes without generated code, which ties a package to one protobuf."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_classes(file: descriptor_pb2.FileDescriptorProto) -> dict[str, Any]:
    """In a private pool, so that they never clash with `caffe_pb2`."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    factory: Any = message_factory
    # Protobuf 4.22 added the first, and 6 removed the second.
    make = getattr(factory, "GetMessageClass", None) or factory.MessageFactory(pool).GetPrototype
    names = [message.name for message in file.message_type]
    return {name: make(pool.FindMessageTypeByName(f"{file.package}.{name}")) for name in names}
