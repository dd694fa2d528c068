//! Sends a reply, one batch in each turn, and leaves the pages that the disk has yet to deliver to a worker.

use std::future::poll_fn;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix::fs::Advice;
use rustix::io::{Errno, ReadWriteFlags};

use crate::http::Status;
use crate::runtime::buffers;
use crate::runtime::buffers::MAX_BATCH;
use crate::runtime::deadline;
use crate::runtime::deadline::Interrupt;
use crate::runtime::ring;
use crate::service::connection::Connection;
use crate::service::connection::client_failed;
use crate::service::file_store::Content;
use crate::service::file_store::OpenFile;
use crate::service::file_store::{Change, FileVersion};
use crate::service::frontend::Site;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Stream};

const READ_AHEAD: u64 = 8 * MAX_BATCH as u64;
/// After this, what a worker has read may have been evicted again.
const STAYS_WARM: Duration = Duration::from_secs(5);
/// Up to this, bytes are written without asking the socket for room. It bounds what a stalled client leaves with us.
const UNASKED: usize = 4 << 10;

const OVERWRITTEN: &str = "it was changed while it was being sent; replace files by renaming";

pub struct Body {
    source: Source,
    left: Range<u64>,
}

enum Source {
    Memory(Arc<[u8]>),
    Disk(Download),
}

struct Download {
    held: Rc<OpenFile>,
    version: FileVersion,
    path: Arc<std::path::Path>,
    /// How far a worker has brought the file into memory, and when.
    warm: Option<(u64, Instant)>,
    just_warmed: bool,
}

/// Comes before a reply is made, so that a client which asks and never reads has none waiting for it.
pub async fn await_room(connection: &Connection, client: &mut Stream) -> Result<(), Outcome> {
    if client.socket.staged() >= UNASKED {
        unless_idle(connection, client, |context, client| client.poll_flush(context).map_err(Failure::Socket)).await?;
        // One that pipelines and does read would otherwise never have to wait.
        ring::yield_turn().await;
    }
    unless_idle(connection, client, |context, client| client.poll_space(context, false)).await.map(drop)
}

pub async fn send(
    connection: &Connection,
    client: &mut Stream,
    mut head: Vec<u8>,
    body: Option<Body>,
) -> Result<(), Outcome> {
    let Some(Body { mut source, mut left }) = body else {
        unless_idle(connection, client, |context, client| client.poll_space(context, false)).await?;
        return write_head(connection, client, &mut head);
    };
    while !left.is_empty() {
        connection.offload_if_due(client, Direction::Out, left.end - left.start);
        let space = unless_idle(connection, client, |context, client| client.poll_space(context, true)).await?;
        // With the head the batch is still a whole number of records.
        let count = (left.end - left.start).min(space.saturating_sub(head.len()).max(1) as u64) as usize;
        let sent = match &mut source {
            Source::Memory(bytes) => {
                buffers::append(&mut head, &bytes[left.start as usize..][..count]);
                write_head(connection, client, &mut head).map(|()| count)?
            }
            Source::Disk(download) => download.send(connection, client, &mut head, &left, count).await?,
        };
        left.start += sent as u64;
        ring::yield_turn().await;
    }
    Ok(())
}

fn write_head(connection: &Connection, client: &mut Stream, head: &mut Vec<u8>) -> Result<(), Outcome> {
    if !head.is_empty() {
        client.write(head).map_err(client_failed)?;
        connection.count(Direction::Out, TransferMethod::UserSpace, head.len());
        buffers::release(head);
    }
    Ok(())
}

async fn unless_idle<T>(
    connection: &Connection,
    client: &mut Stream,
    mut poll: impl FnMut(&Context<'_>, &mut Stream) -> Poll<Result<T, Failure>>,
) -> Result<T, Outcome> {
    poll_fn(|context| match connection.poll_idle(context, &[&client.socket]) {
        Poll::Ready(reason) => Poll::Ready(Err(reason.into())),
        Poll::Pending => poll(context, client).map_err(|failure| match failure {
            Failure::Socket(error @ (Errno::IO | Errno::INVAL)) => unreadable(error),
            failure => client_failed(failure),
        }),
    })
    .await
}

impl Body {
    /// A tiny one joins the head instead.
    pub fn of(
        connection: &Connection,
        site: &Site,
        content: &Content,
        range: Range<u64>,
        head: &mut Vec<u8>,
    ) -> Result<Option<Self>, Status> {
        let source = match content {
            Content::Memory(bytes) if range.end - range.start <= UNASKED as u64 => {
                head.extend_from_slice(&bytes[range.start as usize..range.end as usize]);
                return Ok(None);
            }
            Content::Memory(bytes) => Source::Memory(bytes.clone()),
            Content::Disk { file, version, path } => {
                let held = connection.shard.open_files.hold(site, file, version.inode, &connection.settings.limits);
                if held.is_none()
                    && let Some(more) = connection.shard.throttle(Reason::Descriptors)
                {
                    log::warn!("no descriptor is left for another download: raise `ulimit -Hn` or LimitNOFILE{more}");
                }
                Source::Disk(Download {
                    held: held.ok_or(Status::UNAVAILABLE)?,
                    version: *version,
                    path: path.clone(),
                    warm: None,
                    just_warmed: false,
                })
            }
        };
        Ok(Some(Self { source, left: range }))
    }
}

impl Download {
    /// Sends up to `count` bytes of `left`, or none if the disk had to be waited for.
    async fn send(
        &mut self,
        connection: &Connection,
        client: &mut Stream,
        head: &mut Vec<u8>,
        left: &Range<u64>,
        count: usize,
    ) -> Result<usize, Outcome> {
        self.check_version(connection).await?;
        let (file, offset) = (&self.held.file, left.start);
        // The last byte is always copied, so that the file can be checked between reading and sending it.
        let before_last = count.min((left.end - left.start - 1) as usize);
        let sent = if !client.is_output_offloaded() || before_last == 0 {
            self.copy(connection, client, head, left, count)?
        } else if self.is_in_memory(offset, before_last)? {
            write_head(connection, client, head)?;
            let sent = unless_idle(connection, client, |context, client| {
                client.poll_send_file(context, file, offset, before_last)
            })
            .await?;
            connection.count(Direction::Out, TransferMethod::Sendfile, sent);
            Some(sent)
        } else {
            None
        };
        self.just_warmed = sent.is_none();
        match sent {
            None => self.warm(connection, left).await.map(|()| 0),
            Some(0) => Err(Outcome::because(Reason::FileFailed, "it was cut short while it was being sent")),
            Some(sent) => Ok(sent),
        }
    }

    /// Fails if the file no longer holds the version that the reply began with.
    async fn check_version(&mut self, connection: &Connection) -> Result<(), Outcome> {
        let now = FileVersion::of(&self.held.file).map_err(unreadable)?;
        let is_same = match self.version.change_to(&now) {
            Change::None => true,
            Change::Contents => false,
            Change::Unknown => {
                let path = self.path.clone();
                let was_renamed = connection.shard.process.disk.run(self.held.read_lane, move || !now.is_at(&path));
                connection.deadline.race(was_renamed).await.map_err(disk_interrupted)? == Ok(true)
            }
        };
        self.version = now;
        if is_same { Ok(()) } else { Err(Outcome::because(Reason::FileFailed, OVERWRITTEN)) }
    }

    /// Gives `None` if the disk would have to be waited for, or the version has to be checked again.
    fn copy(
        &self,
        connection: &Connection,
        client: &mut Stream,
        head: &mut Vec<u8>,
        left: &Range<u64>,
        count: usize,
    ) -> Result<Option<usize>, Outcome> {
        buffers::with_plaintext(|buffer| {
            let read = self.read(&mut buffer[head.len()..][..count], left.start)?;
            let is_last = read.is_some_and(|length| left.start + length as u64 == left.end);
            if is_last && FileVersion::of(&self.held.file) != Ok(self.version) {
                return Ok(None);
            }
            if let Some(length @ 1..) = read {
                buffer[..head.len()].copy_from_slice(head);
                client.write(&buffer[..head.len() + length]).map_err(client_failed)?;
                connection.count(Direction::Out, TransferMethod::UserSpace, head.len() + length);
                buffers::release(head);
            }
            Ok(read)
        })
    }

    /// `sendfile` cannot be told not to wait, so the batch's two ends stand for all of it.
    fn is_in_memory(&self, start: u64, count: usize) -> Result<bool, Outcome> {
        let has = |offset| self.read(&mut [0], offset).map(|read| read.is_some());
        Ok(has(start)? && has(start + count as u64 - 1)?)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<Option<usize>, Outcome> {
        let (file, end) = (&self.held.file, offset + buffer.len() as u64);
        let is_warm = self.warm.is_some_and(|(until, since)| end <= until && deadline::now() - since < STAYS_WARM);
        match rustix::io::preadv2(file, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT) {
            Ok(count) => Ok(Some(count)),
            Err(Errno::AGAIN) if !self.just_warmed => Ok(None),
            // Some file systems cannot say what is in memory. On them every byte is warmed first.
            Err(Errno::OPNOTSUPP) if !is_warm => Ok(None),
            Err(Errno::AGAIN | Errno::OPNOTSUPP) => {
                rustix::io::pread(file, buffer, offset).map(Some).map_err(unreadable)
            }
            Err(error) => Err(unreadable(error)),
        }
    }

    async fn warm(&mut self, connection: &Connection, left: &Range<u64>) -> Result<(), Outcome> {
        let (file, start, end) = (self.held.file.clone(), left.start, left.end.min(left.start + READ_AHEAD));
        let job = connection.shard.process.disk.run(self.held.read_lane, move || {
            let _ = rustix::fs::fadvise(&file, start, (end - start).try_into().ok(), Advice::WillNeed);
            (start..end)
                .step_by(64 << 10)
                .chain([end - 1])
                .try_for_each(|offset| file.read_at(&mut [0], offset).map(drop))
        });
        match connection.deadline.race(job).await.map_err(disk_interrupted)? {
            Ok(Ok(())) => self.warm = Some((end, deadline::now())),
            Ok(Err(error)) => return Err(Outcome::because(Reason::FileFailed, error)),
            Err(_) => return Err(Outcome::because(Reason::FileFailed, "the disk is not keeping up")),
        }
        Ok(())
    }
}

fn unreadable(error: Errno) -> Outcome {
    Outcome::because(Reason::FileFailed, error)
}

pub fn disk_interrupted(interrupt: Interrupt) -> Outcome {
    match interrupt {
        Interrupt::Stopped => Reason::Shutdown.into(),
        _ => Outcome::because(Reason::FileFailed, "the disk did not answer within timeouts.idle"),
    }
}
