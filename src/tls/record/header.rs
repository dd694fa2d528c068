//! A record's header, and the additional data that is authenticated with it.

pub const HEADER_LENGTH: usize = 5;

/// RFC 8446, section 5.1.
pub mod content_type {
    pub const ALERT: u8 = 21;
    pub const HANDSHAKE: u8 = 22;
    pub const APPLICATION_DATA: u8 = 23;
}

/// Every record after the handshake carries the version number of TLS 1.2.
pub fn header(kind: u8, length: usize) -> [u8; HEADER_LENGTH] {
    let [high, low] = (length as u16).to_be_bytes();
    [kind, 3, 3, high, low]
}

/// RFC 5246, section 6.2.3.3. `length` is that of the plaintext.
pub fn tls12_additional_data(sequence: u64, kind: u8, length: usize) -> [u8; 13] {
    let mut data = [0; 13];
    data[..8].copy_from_slice(&sequence.to_be_bytes());
    data[8..].copy_from_slice(&header(kind, length));
    data
}
