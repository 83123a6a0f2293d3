"""Declares protocol buffers to the protobuf library, with no generated code."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_classes(**messages: str) -> dict[str, Any]:
    """A class for each message, from fields such as "bytes name=1, Shape[] shapes=2". Other fields pass through."""
    file = descriptor_pb2.FileDescriptorProto(name="hlocall.proto")
    for message, fields in messages.items():
        declared = file.message_type.add(name=message)
        for type, is_list, name, number in re.findall(r"(\w+)(\[])? (\w+)=(\d+)", fields):
            kind = {"type": "TYPE_MESSAGE", "type_name": type} if type in messages else {"type": f"TYPE_{type.upper()}"}
            label = "LABEL_REPEATED" if is_list else "LABEL_OPTIONAL"
            declared.field.add(name=name, number=int(number), label=label, **kind)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
