//! A socket that the ring only watches. Its user reads it by direct system calls, many datagrams at a time.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::slot::Op;
use super::uring;

pub struct ReadWatch {
    key: usize,
}

impl ReadWatch {
    pub fn new(descriptor: Arc<OwnedFd>) -> Self {
        Self { key: uring::with(|ring| ring.adopt(descriptor)) }
    }

    /// Returns whether something has come since the last call. It is watched only if this is called before each turn.
    pub fn take_readable(&self) -> bool {
        uring::with(|ring| {
            ring.start(self.key, Op::Watch);
            std::mem::take(&mut ring.slots[self.key].readable)
        })
    }
}

impl Drop for ReadWatch {
    fn drop(&mut self) {
        uring::with(|ring| ring.abandon(self.key));
    }
}
