"""Builds the kernel program that sorts the connections to a port by their source address.

The program is classic BPF, which needs no privileges. It returns the index of one of the sockets
that listen on the port with SO_REUSEPORT, in the order in which they began to listen.
"""

import ctypes
import ipaddress
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_SO_ATTACH_REUSEPORT_CBPF = 51
_MAX_INSTRUCTIONS = 4096
_GUARD, _SERVER = 0, 1
# The operation codes, from linux/filter.h.
_LOAD_WORD, _LOAD_BYTE, _STORE, _RECALL = 0x20, 0x30, 0x02, 0x60
_AND, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
# Loads from here on read the IP header. Its version decides where the source address is.
_IP_HEADER = 2**32 - 0x100000
_SOURCE_OFFSETS = {4: (12,), 6: (8, 12, 16, 20)}


class _Instruction(NamedTuple):
    code: int
    value: int
    # The number of instructions that a comparison skips.
    if_true: int = 0
    if_false: int = 0


def admit_only(listener: socket.socket, networks: Sequence[Network]) -> None:
    """Give `listener` the connections from outside the networks, and the next listener the rest.

    Raises OSError.
    """
    program = [*_for_version(4, networks), *_for_version(6, networks)]
    program.append(_Instruction(_RETURN, _GUARD))
    if len(program) > _MAX_INSTRUCTIONS:
        raise OSError("the job's nodes have too many scattered addresses")
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", i.code, i.if_true, i.if_false, i.value) for i in program)
    )
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, description)


def _for_version(version: int, networks: Iterable[Network]) -> list[_Instruction]:
    """Return the instructions that decide for a packet of one IP version, and skip any other."""
    body = []
    for word, offset in enumerate(_SOURCE_OFFSETS[version]):
        body += [_Instruction(_LOAD_WORD, _IP_HEADER + offset), _Instruction(_STORE, word)]
    for network in networks:
        body += _for_network(network) if network.version == version else []
    body.append(_Instruction(_RETURN, _GUARD))
    return [
        _Instruction(_LOAD_BYTE, _IP_HEADER),
        _Instruction(_AND, 0xF0),
        _Instruction(_JUMP_IF_EQUAL, version << 4, if_true=1),
        _Instruction(_JUMP, len(body)),
        *body,
    ]


def _for_network(network: Network) -> list[_Instruction]:
    """Return the instructions that admit an address in the network, and go on for any other."""
    values = struct.iter_unpack("!I", network.network_address.packed)
    masks = struct.iter_unpack("!I", network.netmask.packed)
    instructions = [_Instruction(_RETURN, _SERVER)]
    for word, ((value,), (mask,)) in enumerate(zip(values, masks, strict=True)):
        instructions[:0] = [
            _Instruction(_RECALL, word),
            *([] if mask == 2**32 - 1 else [_Instruction(_AND, mask)]),
            _Instruction(_JUMP_IF_EQUAL, value, if_false=len(instructions)),
        ]
    return instructions
