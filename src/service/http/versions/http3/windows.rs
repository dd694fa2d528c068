//! Sizes a connection's two windows, which bound what QUIC holds for it, within its shard's budget.

use super::wire::Wire;
use crate::admission::MemoryCharge;
use crate::transport::quic::settings::{BASE_RECEIVE_WINDOW, BASE_SEND_WINDOW, STREAM_WINDOW};

/// QUIC keeps what it has sent until that is acknowledged, so the send window follows the congestion window.
const MIN_SEND_WINDOW: usize = 256 << 10;
const MAX_SEND_WINDOW: usize = 8 << 20;
/// This many uploads each get a whole window of their own, so that one that stalls holds up no other request.
const MAX_UPLOADS: u32 = 8;

pub struct Windows<'a> {
    sending: MemoryCharge<'a>,
    receiving: MemoryCharge<'a>,
    send_window: usize,
    uploads: u32,
}

impl<'a> Windows<'a> {
    pub fn new(sending: MemoryCharge<'a>, receiving: MemoryCharge<'a>) -> Self {
        Self { sending, receiving, send_window: BASE_SEND_WINDOW, uploads: 0 }
    }

    pub fn update(&mut self, wire: &mut Wire<'_>) {
        let quinn = &mut wire.quic.quinn;
        // The control stream is always open.
        let wanted = match quinn.streams().send_streams() {
            ..=1 => BASE_SEND_WINDOW,
            _ if wire.unsent == 0 => self.send_window,
            _ => {
                let congestion_window = quinn.congestion_state().window() as usize;
                (2 * congestion_window)
                    .next_power_of_two()
                    .clamp(MIN_SEND_WINDOW, MAX_SEND_WINDOW)
                    .max(self.send_window)
            }
        };
        if wanted != self.send_window && self.sending.set(wanted - BASE_SEND_WINDOW) {
            self.send_window = wanted;
            quinn.set_send_window(wanted as u64);
        }
        // A window that has been given cannot be taken back, so it is charged for as long as the connection lasts.
        let uploads = wire.uploads.min(MAX_UPLOADS).min(self.uploads + 1);
        if uploads > self.uploads && self.receiving.set((uploads * STREAM_WINDOW) as usize) {
            self.uploads = uploads;
            quinn.set_receive_window((BASE_RECEIVE_WINDOW + uploads * STREAM_WINDOW).into());
        }
    }
}
