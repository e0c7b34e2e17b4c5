"""Selection of the local IPv4 addresses that a rank listens on."""

import ipaddress
import socket

import psutil

from megatron_ext.utils.errors import UserError


def is_loopback(address: str) -> bool:
    """Return whether only this host can reach the IP address `address`."""
    return ipaddress.ip_address(address).is_loopback


def get_interface_address(interface: str) -> str:
    """Return the first IPv4 address of `interface`, the value of --interface."""
    addresses_by_interface = _list_interfaces()
    if interface not in addresses_by_interface:
        raise UserError(
            f"--interface {interface} has no IPv4 address on this machine. Choose one of "
            f"{', '.join(addresses_by_interface)}."
        )
    return addresses_by_interface[interface][0]


def find_source_address(address: str) -> str:
    """Return the local address that the routing table selects for packets to `address`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((address, 1))  # Connecting a UDP socket sends no packet.
        return udp_socket.getsockname()[0]


def select_rendezvous_addresses(host: str, interface_address: str | None) -> list[str]:
    """Return the addresses on which rank 0 listens for ranks that connect to `host`.

    Args:
        host: Rank 0's name or IP address, as the other ranks know it.
        interface_address: The address of --interface, if that flag is set.
    """
    address = socket.gethostbyname(host)
    local_addresses = [entry for entries in _list_interfaces().values() for entry in entries]
    addresses = [address] if is_loopback(address) or address in local_addresses else []
    if interface_address:
        addresses.append(interface_address)
    elif is_loopback(address) and host not in (address, "localhost"):
        # Debian maps a machine's own name to 127.0.1.1, while other machines resolve the name to
        # one of its external addresses.
        addresses += [entry for entry in local_addresses if not is_loopback(entry)]
    if not addresses:
        raise UserError(
            f"--address {host} is not an address of rank 0's machine, which has "
            f"{', '.join(local_addresses)}. Correct it or, behind NAT, add --interface on rank 0."
        )
    return list(dict.fromkeys(addresses))


def _list_interfaces() -> dict[str, list[str]]:
    """Return the IPv4 addresses of each interface that has any."""
    return {
        name: addresses
        for name, entries in psutil.net_if_addrs().items()
        if (addresses := [entry.address for entry in entries if entry.family == socket.AF_INET])
    }
