//! The memory by which the HTTP/2 windows of one client's connection have grown, for its uploads and its backends' replies.

use super::session::Session;
use crate::admission::MemoryCharge;
use crate::http::http2::Growth;
use crate::service::connection::Connection;

/// These bound the growth for one connection of a client.
const MAX_BULK_GROWTH: u32 = 512 << 10;
const MAX_LONG_PATH_GROWTH: u32 = 16 << 20;

/// One stream's part of it. Dropping this gives it back.
pub struct WindowMemory<'a> {
    session: &'a Session,
    charge: MemoryCharge<'a>,
    bytes: u32,
}

impl<'a> WindowMemory<'a> {
    pub fn new(connection: &'a Connection, session: &'a Session) -> Self {
        Self { session, charge: connection.shard.stream_budget.charge(connection.client.get().ip()), bytes: 0 }
    }

    /// Returns whether the connection and the shard both have room for `more`.
    pub fn grow(&mut self, more: u32, growth: Growth) -> bool {
        let total = self.session.window_growth.get() + more;
        let limit = if growth == Growth::Bulk { MAX_BULK_GROWTH } else { MAX_LONG_PATH_GROWTH };
        let has_room = total <= limit && self.charge.set((self.bytes + more) as usize);
        if has_room {
            self.bytes += more;
            self.session.window_growth.set(total);
        }
        has_room
    }
}

impl Drop for WindowMemory<'_> {
    fn drop(&mut self) {
        self.session.window_growth.update(|total| total - self.bytes);
    }
}
