//! When a connection is handed to kernel TLS.

use super::connection::Connection;
use crate::config::{Ktls, KtlsMode};
use crate::telemetry::shard::Direction;
use crate::transport::stream::{Handover, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offload {
    Never,
    /// Handing over costs more than it saves on a short connection.
    IfBulk,
    Now,
    Done,
}

impl Offload {
    pub fn planned(settings: &Ktls) -> Self {
        match settings.mode {
            KtlsMode::Auto => Self::IfBulk,
            KtlsMode::Always => Self::Now,
            KtlsMode::Off => Self::Never,
        }
    }
}

/// Call it before each read or write. `coming` is what is known to follow, such as the rest of a file.
#[inline]
pub fn attempt(connection: &mut Connection, client: &mut Stream, coming: u64) {
    let is_due = match connection.offload {
        Offload::IfBulk => connection.bytes[0] + connection.bytes[1] + coming >= connection.settings.ktls.threshold,
        Offload::Now => true,
        Offload::Never | Offload::Done => false,
    };
    if is_due {
        connection.offload = hand_over(connection, client);
    }
}

fn hand_over(connection: &Connection, client: &mut Stream) -> Offload {
    let Some(cipher) = connection.negotiated.map(|negotiated| negotiated.cipher) else { return Offload::Never };
    let (kernel, metrics, settings) =
        (&connection.shard.process.kernel, &connection.shard.metrics, &connection.settings.ktls);
    let terms = || Handover {
        cipher,
        can_rekey: kernel.rekey,
        records_per_key: settings.records_per_key,
        rekeys: [Direction::In, Direction::Out].map(|direction| metrics.rekeys(direction)),
    };
    match kernel.permit(settings, cipher).and_then(|()| client.try_hand_over(terms)) {
        Ok(true) => {
            metrics.offloads.increment(1);
            Offload::Done
        }
        Ok(false) => Offload::Now,
        Err(reason) => {
            metrics.fallback(reason);
            Offload::Never
        }
    }
}
