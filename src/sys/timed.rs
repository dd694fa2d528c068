//! A blocking socket whose reads and writes all end by one deadline. It must not be used on a shard.

use std::io::{self, Read, Write};
use std::time::Instant;

use socket2::Socket;

pub struct Timed {
    pub socket: Socket,
    pub deadline: Instant,
}

impl Timed {
    fn within<T>(&mut self, call: impl FnOnce(&mut Socket) -> io::Result<T>) -> io::Result<T> {
        let left = self
            .deadline
            .checked_duration_since(Instant::now())
            .filter(|left| left.as_micros() > 0)
            .ok_or(io::ErrorKind::TimedOut)?;
        self.socket.set_read_timeout(Some(left))?;
        self.socket.set_write_timeout(Some(left))?;
        call(&mut self.socket).map_err(|error| {
            if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error }
        })
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.within(|socket| socket.read(buffer))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.within(|socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
