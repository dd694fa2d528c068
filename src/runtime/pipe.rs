//! Moves bytes between two sockets without their entering user space.
//!
//! A shard has one pipe, and it is empty between calls: batches are sized to the sink's free space, and what the
//! sink leaves all the same is copied out. So a stalled connection holds no pipe.

use std::cell::Cell;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, splice};

use super::buffers;
use super::buffers::MAX_BATCH;
use super::ring::Socket;

thread_local! {
    static PIPE: Cell<Option<(OwnedFd, OwnedFd)>> = const { Cell::new(None) };
}

/// Returns the bytes moved. With none, an ordinary read must find out why. That read also serves when no pipe can be
/// had. `source` must not be under kernel TLS.
pub fn relay(source: &Socket, sink: &Socket, limit: usize) -> usize {
    if !source.stop_receiving() || !sink.flush_now(false) {
        return 0;
    }
    let Some((reader, writer)) = PIPE.take().or_else(open) else { return 0 };
    let filled = match source.read_with(|socket| splice(socket, None, &writer, None, limit, SpliceFlags::NONBLOCK)) {
        Some(Ok(count)) => count,
        None | Some(Err(Errno::AGAIN | Errno::INVAL | Errno::INTR)) => 0,
        Some(Err(error)) => {
            source.fail_input(error);
            0
        }
    };
    if filled > 0 {
        let sent = sink.write_with(filled, |socket| splice(&reader, None, socket, None, filled, SpliceFlags::NONBLOCK));
        if sent < filled && !copy_out(&reader, filled - sent, sink) {
            // The pipe is not empty, so it is dropped with the connection.
            sink.write_with(filled, |_| Err(Errno::IO));
            return filled;
        }
    }
    PIPE.set(Some((reader, writer)));
    filled
}

fn copy_out(pipe: &OwnedFd, count: usize, sink: &Socket) -> bool {
    buffers::with_wire(|scratch| {
        let is_whole = rustix::io::read(pipe, &mut scratch[..count]) == Ok(count);
        sink.write(if is_whole { &scratch[..count] } else { &[] });
        is_whole
    })
}

fn open() -> Option<(OwnedFd, OwnedFd)> {
    let pipe = rustix::pipe::pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).ok()?;
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe.1, MAX_BATCH);
    Some(pipe)
}
