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
use super::socket;
use super::socket::Socket;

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
    let filled = source.with(|slot| {
        if !slot.may_read_directly() {
            return 0;
        }
        splice(&slot.descriptor, None, &writer, None, limit, SpliceFlags::NONBLOCK).unwrap_or_else(|error| {
            if !matches!(error, Errno::AGAIN | Errno::INVAL | Errno::INTR) {
                slot.input_failed(error);
            }
            0
        })
    });
    if filled > 0 {
        let sent = sink.with(|slot| {
            let sent = splice(&reader, None, &slot.descriptor, None, filled, SpliceFlags::NONBLOCK);
            socket::wrote(slot, sent, filled)
        });
        if sent < filled && !copy_out(&reader, filled - sent, sink) {
            sink.with(|slot| slot.fail_output(Errno::IO));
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
