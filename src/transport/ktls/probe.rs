//! What this kernel's TLS can do. The kernel is probed, since version numbers say little about a distribution's kernel.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use rustix::io::Errno;

use super::keys;
use crate::config::{Aead, Version};
use crate::sys::ktls::{self, KeyDirection};

#[derive(Clone, Debug, Default)]
pub struct KtlsSupport {
    /// Why there is no kernel TLS at all, and how to fix that.
    pub lack: Option<String>,
    pub ciphers: Vec<(Version, Aead)>,
    pub rekey: bool,
}

impl KtlsSupport {
    pub fn probe() -> Self {
        let mut abilities = Self::default();
        abilities.lack = abilities.try_all().err().map(|error| match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => "this kernel has no TLS module loaded: run `modprobe tls` as root".into(),
            _ => format!("kernel TLS cannot be set up on a loopback connection: {error}"),
        });
        abilities
    }

    fn try_all(&mut self) -> io::Result<()> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).or_else(|_| TcpListener::bind((Ipv6Addr::LOCALHOST, 0)))?;
        for version in Version::ALL {
            for aead in Aead::ALL {
                let socket = TcpStream::connect(listener.local_addr()?)?;
                let _peer = listener.accept()?;
                ktls::attach(socket.as_fd())?;
                let both_ways = || {
                    let set = |direction| keys::try_cipher(socket.as_fd(), direction, version, aead).is_ok();
                    set(KeyDirection::Send) && set(KeyDirection::Receive)
                };
                if both_ways() {
                    self.ciphers.push((version, aead));
                    self.rekey |= version == Version::Tls13 && both_ways();
                }
            }
        }
        if self.ciphers.is_empty() { Err(io::Error::other("it has none of our ciphers")) } else { Ok(()) }
    }
}
