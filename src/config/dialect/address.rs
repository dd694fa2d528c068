//! Parses hosts and ports as `getaddrinfo` takes them. A listener's host name is looked up at once, which can block.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;

use anyhow::Result;

use super::Setting;
use crate::config::{BackendAddress, text};
use crate::sys::disk::Disk;

/// Returns every address of `host`, IPv4 first. `*` stands for all of this machine's.
pub fn listen(host: &str, port: &str, setting: &Setting, disk: &dyn Disk) -> Result<Vec<SocketAddr>> {
    let port = port_number(port, setting, disk)?;
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![(ip, port).into()]);
    }
    let mut addresses: Vec<SocketAddr> = match host {
        "*" | "" => vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()],
        _ => match (host, port).to_socket_addrs() {
            Ok(found) => found.collect(),
            Err(error) => return Err(setting.error(format!("cannot find the address of {host:?}: {error}"))),
        },
    };
    addresses.sort();
    addresses.dedup();
    // A machine without IPv6 still has `::1 localhost` in its hosts file.
    if addresses.iter().any(SocketAddr::is_ipv4) {
        addresses.retain(|address| address.is_ipv4() || UdpSocket::bind((address.ip(), 0)).is_ok());
    }
    Ok(addresses)
}

pub fn backend(host: &str, port: &str, setting: &Setting, disk: &dyn Disk) -> Result<BackendAddress> {
    let port = port_number(port, setting, disk)?;
    let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    // A host may well be called "unix", but the native spelling would take it for a socket's path.
    if host == "unix" {
        return Ok(BackendAddress::Name { host: host.into(), port });
    }
    address.parse().map_err(|_| setting.error(format!("cannot connect to {address:?}: name one host, and a port")))
}

/// Accepts a number, or a service name such as `https`.
fn port_number(port: &str, setting: &Setting, disk: &dyn Disk) -> Result<u16> {
    let by_name = || {
        let services = text::decode(&disk.read(Path::new("/etc/services")).ok()?);
        services.lines().find_map(|line| {
            let mut words = line.split('#').next()?.split_whitespace();
            let name = words.next()?;
            let number = words.next()?.strip_suffix("/tcp")?;
            (name == port || words.any(|alias| alias == port)).then(|| number.parse().ok())?
        })
    };
    port.trim().parse().ok().or_else(by_name).ok_or_else(|| {
        setting.error(format!("{port:?} is not a port: use a number up to 65535, or a name from /etc/services"))
    })
}
