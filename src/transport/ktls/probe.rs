//! What this kernel's TLS can do. It is asked, since version numbers say little about a distribution's kernel.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use rustix::io::Errno;

use crate::config::{Cipher, Ktls, KtlsMode, Version};
use crate::sys::ktls;
use crate::sys::ktls::{Aead, Direction};
use crate::telemetry::outcome::Fallback;

#[derive(Clone, Debug, Default)]
pub struct KtlsSupport {
    /// Why there is no kernel TLS at all, with the mend.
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
        for (version, number) in [(Version::Tls12, 0x303), (Version::Tls13, 0x304)] {
            for aead in Aead::ALL {
                let socket = TcpStream::connect(listener.local_addr()?)?;
                let _peer = listener.accept()?;
                ktls::attach(socket.as_fd())?;
                let both_ways = || {
                    let set = |direction| ktls::try_cipher(socket.as_fd(), direction, number, aead).is_ok();
                    set(Direction::Send) && set(Direction::Receive)
                };
                if both_ways() {
                    self.ciphers.push((version, aead));
                    self.rekey |= version == Version::Tls13 && both_ways();
                }
            }
        }
        if self.ciphers.is_empty() { Err(io::Error::other("it has none of our ciphers")) } else { Ok(()) }
    }

    pub fn permit(&self, settings: &Ktls, cipher: &Cipher) -> Result<(), Fallback> {
        let accepts_risk = settings.mode == KtlsMode::Always || settings.without_rekey;
        if self.lack.is_some() {
            Err(Fallback::NoKernelTls)
        } else if !self.ciphers.contains(&(cipher.version, aead_of(cipher))) {
            Err(Fallback::Cipher)
        } else if cipher.version == Version::Tls13 && !self.rekey && !accepts_risk {
            Err(Fallback::NoRekey)
        } else {
            Ok(())
        }
    }
}

pub fn aead_of(cipher: &Cipher) -> Aead {
    match cipher.iana_name {
        name if name.contains("AES_128") => Aead::Aes128Gcm,
        name if name.contains("AES_256") => Aead::Aes256Gcm,
        _ => Aead::ChaCha20Poly1305,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_cannot_rekey_gets_tls13_only_on_request() {
        let ciphers = Version::ALL.map(|version| (version, Aead::Aes128Gcm)).to_vec();
        let (old, auto) = (KtlsSupport { lack: None, ciphers, rekey: false }, Ktls::default());
        let [tls13, aes256, _, tls12, ..] = &Cipher::ALL;
        assert_eq!(old.permit(&auto, tls12), Ok(()));
        assert_eq!(old.permit(&auto, aes256), Err(Fallback::Cipher));
        assert_eq!(old.permit(&auto, tls13), Err(Fallback::NoRekey));
        assert_eq!(old.permit(&Ktls { without_rekey: true, ..auto }, tls13), Ok(()));
        assert_eq!(old.permit(&Ktls { mode: KtlsMode::Always, ..auto }, tls13), Ok(()));
    }
}
