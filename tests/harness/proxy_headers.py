"""Headers of the PROXY protocol, written from its specification."""

from ipaddress import ip_address

SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"
LOCAL = SIGNATURE + b"\x20\x00\x00\x00"


def v1(ip, extra=b""):
    return f"PROXY TCP{ip_address(ip).version} {ip} {ip} 65535 80\r\n".encode()


def v2(ip, extra=b""):
    packed = ip_address(ip).packed
    body = packed + bytes(len(packed) + 4) + extra
    return (
        SIGNATURE
        + (b"\x21\x11" if len(packed) == 4 else b"\x21\x21")
        + len(body).to_bytes(2)
        + body
    )
