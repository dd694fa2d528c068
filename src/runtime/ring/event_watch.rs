//! An eventfd that ends the ring's wait when another thread signals it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::readable::ReadWatch;

pub struct EventWatch {
    event: Arc<OwnedFd>,
    watch: ReadWatch,
}

impl EventWatch {
    pub fn new(event: Arc<OwnedFd>) -> Self {
        Self { watch: ReadWatch::new(event.clone()), event }
    }

    /// Returns whether it was signalled since the last call. It is watched only if this is called before each turn.
    pub fn take_signal(&self) -> bool {
        let was_signalled = self.watch.take_readable();
        if was_signalled {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
        was_signalled
    }
}
