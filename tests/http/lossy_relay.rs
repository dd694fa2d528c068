//! A UDP relay for one client that delays, drops and reorders datagrams in both directions.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

/// Dropping it ends its thread.
pub struct LossyRelay(Arc<UdpSocket>);

impl LossyRelay {
    pub fn to(server: SocketAddr) -> Self {
        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").unwrap());
        socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
        let relay = Self(socket.clone());
        thread::spawn(move || {
            let (mut random, mut client, mut buffer) = (fastrand::Rng::with_seed(1), server, [0; 2048]);
            let mut delayed = BTreeMap::new();
            while Arc::strong_count(&socket) > 1 {
                if let Ok((length, from)) = socket.recv_from(&mut buffer)
                    && random.u8(..100) > 0
                {
                    client = if from == server { client } else { from };
                    let delay = Duration::from_millis(if random.u8(..50) == 0 { 5 } else { 2 });
                    let to = if from == server { client } else { server };
                    delayed.insert(Instant::now() + delay, (to, buffer[..length].to_vec()));
                }
                while let Some(due) = delayed.first_entry().filter(|entry| *entry.key() <= Instant::now()) {
                    let (to, bytes) = due.remove();
                    let _ = socket.send_to(&bytes, to);
                }
            }
        });
        relay
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }
}
