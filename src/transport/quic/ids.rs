//! Our connection ids, which say where a connection lives: two bytes of shard, four of process, and eight at random.

use std::time::Duration;

use quinn_proto::{ConnectionId, ConnectionIdGenerator, InvalidCid};

const LENGTH: usize = 14;

/// This is random, so an id that a client has made up is not taken for a process's.
pub type ProcessTag = [u8; 4];

pub struct Generator {
    pub shard: u16,
    pub process: ProcessTag,
}

impl ConnectionIdGenerator for Generator {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = [0; LENGTH];
        id[..2].copy_from_slice(&self.shard.to_be_bytes());
        id[2..6].copy_from_slice(&self.process);
        rand::fill(&mut id[6..]);
        ConnectionId::new(&id)
    }

    /// A datagram for another process gets no stateless reset.
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        (id.get(2..6) == Some(&self.process)).then_some(()).ok_or(InvalidCid)
    }

    fn cid_len(&self) -> usize {
        LENGTH
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// Reads the start of a datagram's destination id (RFC 8999, section 5), as `sys::udp::steer_by_id` does.
///
/// The number, modulo the count of shards, is the datagram's shard. That also spreads the ids that clients make up.
pub fn destination(datagram: &[u8]) -> Option<(u16, ProcessTag)> {
    let start = if datagram.first()? & 0x80 == 0 { 1 } else { 6 };
    let &[high, low, ref tag @ ..] = datagram.get(start..)?.first_chunk::<6>()?;
    Some((u16::from_be_bytes([high, low]), *tag))
}
