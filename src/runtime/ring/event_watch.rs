//! An eventfd that ends the ring's wait when another thread signals it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::slot::Op;
use super::uring;

pub struct EventWatch {
    key: usize,
}

impl EventWatch {
    pub fn new(event: Arc<OwnedFd>) -> Self {
        Self { key: uring::with(|ring| ring.adopt(event)) }
    }

    /// Returns whether it was signalled since the last call. It is watched only if this is called before each turn.
    pub fn take_signal(&self) -> bool {
        uring::with(|ring| {
            ring.start(self.key, Op::Watch);
            let slot = &mut ring.slots[self.key];
            let was_signalled = std::mem::take(&mut slot.readable);
            if was_signalled {
                let _ = rustix::io::read(&slot.descriptor, &mut [0; 8]);
            }
            was_signalled
        })
    }
}

impl Drop for EventWatch {
    fn drop(&mut self) {
        uring::with(|ring| ring.abandon(self.key));
    }
}
