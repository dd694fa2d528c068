//! Waits for room to write.
//!
//! io_uring cannot do it: once the peer has sent its FIN, every poll ends at once, whatever it was for, and a
//! blocked send moves to a kernel thread of its own. So these waits go to one epoll set, which the ring polls.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

pub struct WritableEpoll(OwnedFd);

impl WritableEpoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// `key` is reported once.
    pub fn watch(&self, key: usize, socket: &OwnedFd) -> Result<(), Errno> {
        let (data, flags) = (EventData::new_u64(key as u64), EventFlags::OUT | EventFlags::ONESHOT);
        epoll::modify(&self.0, socket, data, flags).or_else(|_| epoll::add(&self.0, socket, data, flags))
    }

    pub fn forget(&self, socket: &OwnedFd) {
        let _ = epoll::delete(&self.0, socket);
    }

    pub fn ready(&self) -> impl Iterator<Item = usize> + use<> {
        let mut events = Vec::with_capacity(256);
        let _ = epoll::wait(&self.0, spare_capacity(&mut events), Some(&Timespec::default()));
        events.into_iter().map(|event| event.data.u64() as usize)
    }
}

impl AsRawFd for WritableEpoll {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
