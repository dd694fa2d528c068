//! Reads a ClientHello ahead of the handshake, to choose the route whose rules the handshake follows.

use rustls::server::{Accepted, Acceptor};

use super::TlsError;

/// rustls's unbuffered connection cannot change its configuration, so a throwaway one reads the hello first.
#[derive(Default)]
pub struct HelloReader(Acceptor);

pub enum Hello {
    Incomplete,
    Read(Box<Accepted>),
    /// With the alert to send. No route's handshake is tried, in case it read the same bytes differently.
    Unreadable(Vec<u8>, TlsError),
}

impl HelloReader {
    pub fn feed(&mut self, mut bytes: &[u8]) -> Hello {
        while !bytes.is_empty() {
            if !matches!(self.0.read_tls(&mut bytes), Ok(1..)) {
                return Hello::Unreadable(Vec::new(), TlsError::Flood);
            }
            match self.0.accept() {
                Ok(Some(hello)) => return Hello::Read(Box::new(hello)),
                Ok(None) => {}
                Err((error, mut alert)) => {
                    let mut record = Vec::new();
                    let _ = alert.write_all(&mut record);
                    return Hello::Unreadable(record, error.into());
                }
            }
        }
        Hello::Incomplete
    }
}
