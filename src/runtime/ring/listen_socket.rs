//! A listening socket that the ring accepts from.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::slot::Op;
use super::uring;

pub struct ListenSocket {
    key: usize,
}

impl ListenSocket {
    pub fn new(descriptor: Arc<OwnedFd>) -> Self {
        Self { key: uring::with(|ring| ring.adopt(descriptor)) }
    }

    /// Starts to accept, unless it already does. `is_shared` says that other shards accept from this socket too.
    pub fn start(&self, is_shared: bool) {
        uring::with(|ring| {
            if ring.slots[self.key].is_at_rest() {
                ring.start(self.key, if is_shared { Op::AcceptOne } else { Op::Accept });
            }
        });
    }

    /// Asks the kernel to stop accepting, and returns whether it has.
    pub fn stop(&self) -> bool {
        uring::with(|ring| {
            ring.cancel_all(self.key);
            ring.slots[self.key].is_at_rest()
        })
    }

    pub fn next_accepted(&self) -> Option<Result<OwnedFd, Errno>> {
        uring::with(|ring| ring.slots[self.key].accepted.as_mut()?.pop_front())
    }
}

impl Drop for ListenSocket {
    fn drop(&mut self) {
        uring::with(|ring| ring.abandon(self.key));
    }
}
