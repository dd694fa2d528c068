//! Writes to a log so that a full disk or pipe leaves no half line in it.
//!
//! A file is cut back to its last whole line. Where that is impossible, as with a pipe, the rest of the line is kept
//! and written first when there is room again.

use std::os::fd::BorrowedFd;

use rustix::fs::{SeekFrom, fstat, ftruncate, seek};
use rustix::io::{retry_on_intr, write};

pub struct WholeLines {
    /// This is the unwritten end of a line whose start has been written.
    rest: Vec<u8>,
    /// `rest` belongs to this device and inode. The log may have been replaced since.
    owner: Option<(u64, u64)>,
}

impl WholeLines {
    pub const fn new() -> Self {
        Self { rest: Vec::new(), owner: None }
    }

    /// Each line in `lines` ends with a line feed. Returns how many were lost.
    pub fn append(&mut self, log: BorrowedFd<'_>, lines: &[u8]) -> usize {
        if !self.finish_line(log) {
            return count_lines(lines);
        }
        let (written, unwritten) = lines.split_at(write_some(log, lines));
        let torn = written.iter().rev().take_while(|&&byte| byte != b'\n').count();
        if torn == 0 || truncate_partial_line(log, torn as u64).is_some() {
            return count_lines(unwritten);
        }
        self.rest = unwritten.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default().to_vec();
        self.owner = identity(log);
        count_lines(&unwritten[self.rest.len()..])
    }

    /// Returns whether the log is at the start of a line.
    fn finish_line(&mut self, log: BorrowedFd<'_>) -> bool {
        if !self.rest.is_empty() && identity(log) != self.owner {
            self.rest.clear();
        }
        let written = write_some(log, &self.rest);
        self.rest.drain(..written);
        self.rest.is_empty()
    }
}

fn write_some(log: BorrowedFd<'_>, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len()
        && let Ok(count @ 1..) = retry_on_intr(|| write(log, &bytes[written..]))
    {
        written += count;
    }
    written
}

/// Removes the last `count` bytes that we wrote, unless another process has appended since, as in an upgrade.
fn truncate_partial_line(log: BorrowedFd<'_>, count: u64) -> Option<()> {
    let end = seek(log, SeekFrom::Current(0)).ok()?;
    if fstat(log).ok()?.st_size as u64 != end {
        return None;
    }
    let start = end.checked_sub(count)?;
    ftruncate(log, start).ok()?;
    // Standard output need not be in append mode.
    seek(log, SeekFrom::Start(start)).ok().map(drop)
}

fn identity(log: BorrowedFd<'_>) -> Option<(u64, u64)> {
    fstat(log).ok().map(|stat| (stat.st_dev, stat.st_ino))
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::os::fd::AsFd;

    use rustix::pipe::{PipeFlags, pipe_with};

    use super::*;

    #[test]
    fn a_full_disk_loses_counted_lines() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        assert_eq!(WholeLines::new().append(full.as_fd(), b"a\nb\n"), 2);
    }

    #[test]
    fn a_line_that_a_full_pipe_tore_is_finished_later() {
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK).unwrap();
        let line = "x".repeat(1000) + "\n";
        let mut log = WholeLines::new();
        let lost = log.append(writer.as_fd(), line.repeat(2000).as_bytes());
        assert!(lost > 0 && !log.rest.is_empty());
        assert_eq!(log.append(writer.as_fd(), b"lost\n"), 1);
        let mut reader = File::from(reader);
        let mut text = Vec::new();
        reader.read_to_end(&mut text).unwrap_err();
        assert_eq!(log.append(writer.as_fd(), b"next\n"), 0);
        reader.read_to_end(&mut text).unwrap_err();
        assert!(text == (line.repeat(2000 - lost) + "next\n").as_bytes());
    }
}
