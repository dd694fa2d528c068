//! Sends a reply, one batch in each turn, and never reads a page that the disk has yet to deliver.

use std::fs::File;
use std::future::poll_fn;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustix::fs::Advice;
use rustix::io::{Errno, ReadWriteFlags};

use crate::conn::connection::client_failed;
use crate::conn::{Connection, offload};
use crate::http::lookup::Content;
use crate::net::buffers::{self, LARGEST_BATCH};
use crate::net::deadline::Interrupt;
use crate::net::ring;
use crate::net::stream::{Failure, Stream};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Path, Way};

const READ_LANE: u64 = 1;
const READ_AHEAD: u64 = 8 * LARGEST_BATCH as u64;

pub struct Body {
    file: Arc<File>,
    left: Range<u64>,
    /// A worker has brought the file into memory up to here.
    warm_until: u64,
    just_warmed: bool,
}

pub async fn send(
    connection: &mut Connection,
    client: &mut Stream,
    mut head: Vec<u8>,
    body: Option<Body>,
) -> Result<(), Outcome> {
    let Some(mut body) = body else {
        unless_idle(connection, client, |context, client| client.poll_space(context, false)).await?;
        return write_head(connection, client, &mut head);
    };
    while !body.left.is_empty() {
        offload::attempt(connection, client, body.left.end - body.left.start);
        let space = unless_idle(connection, client, |context, client| client.poll_space(context, true)).await?;
        // With the head the batch is still a whole number of records.
        let count = (body.left.end - body.left.start).min(space.saturating_sub(head.len()).max(1) as u64) as usize;
        let sent = if !client.can_send_files() {
            body.copy(connection, client, &mut head, count)?
        } else if body.is_in_memory(count)? {
            write_head(connection, client, &mut head)?;
            let (file, offset) = (&body.file, body.left.start);
            let sent =
                unless_idle(connection, client, |context, client| client.poll_send_file(context, file, offset, count))
                    .await?;
            connection.moved(Way::Out, Path::Sendfile, sent);
            Some(sent)
        } else {
            None
        };
        body.just_warmed = sent.is_none();
        match sent {
            None => body.warm(connection).await?,
            Some(0) => return Err(Outcome::because(Reason::FileFailed, "it was cut short while it was being sent")),
            Some(sent) => {
                body.left.start += sent as u64;
                ring::yield_turn().await;
            }
        }
    }
    Ok(())
}

fn write_head(connection: &mut Connection, client: &mut Stream, head: &mut Vec<u8>) -> Result<(), Outcome> {
    if !head.is_empty() {
        client.write(head).map_err(client_failed)?;
        connection.moved(Way::Out, Path::UserSpace, head.len());
        buffers::release(head);
    }
    Ok(())
}

async fn unless_idle(
    connection: &Connection,
    client: &mut Stream,
    mut poll: impl FnMut(&Context<'_>, &mut Stream) -> Poll<Result<usize, Failure>>,
) -> Result<usize, Outcome> {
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
    /// A small file joins the head instead.
    pub fn of(content: &Content, range: Range<u64>, head: &mut Vec<u8>) -> Option<Self> {
        match content {
            Content::Memory(bytes) => {
                head.extend_from_slice(&bytes[range.start as usize..range.end as usize]);
                None
            }
            Content::Disk { file, .. } => {
                Some(Self { file: file.clone(), left: range, warm_until: 0, just_warmed: false })
            }
        }
    }

    /// Gives `None` if the disk would have to be waited for.
    fn copy(
        &self,
        connection: &mut Connection,
        client: &mut Stream,
        head: &mut Vec<u8>,
        count: usize,
    ) -> Result<Option<usize>, Outcome> {
        buffers::with_plaintext(|buffer| {
            let read = self.read(&mut buffer[head.len()..][..count], self.left.start)?;
            if let Some(length @ 1..) = read {
                buffer[..head.len()].copy_from_slice(head);
                client.write(&buffer[..head.len() + length]).map_err(client_failed)?;
                connection.moved(Way::Out, Path::UserSpace, head.len() + length);
                buffers::release(head);
            }
            Ok(read)
        })
    }

    /// `sendfile` cannot be told not to wait, so the batch's two ends stand for all of it.
    fn is_in_memory(&self, count: usize) -> Result<bool, Outcome> {
        let has = |offset| self.read(&mut [0], offset).map(|read| read.is_some());
        Ok(has(self.left.start)? && has(self.left.start + count as u64 - 1)?)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<Option<usize>, Outcome> {
        let is_warm = offset + buffer.len() as u64 <= self.warm_until;
        match rustix::io::preadv2(&self.file, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT) {
            Ok(count) => Ok(Some(count)),
            Err(Errno::AGAIN) if !self.just_warmed => Ok(None),
            // Some file systems cannot say what is in memory. On them every byte is warmed first.
            Err(Errno::OPNOTSUPP) if !is_warm => Ok(None),
            Err(Errno::AGAIN | Errno::OPNOTSUPP) => {
                rustix::io::pread(&self.file, buffer, offset).map(Some).map_err(unreadable)
            }
            Err(error) => Err(unreadable(error)),
        }
    }

    async fn warm(&mut self, connection: &Connection) -> Result<(), Outcome> {
        let (file, Range { start, end }) = (self.file.clone(), self.left.clone());
        let end = end.min(start + READ_AHEAD);
        let job = connection.local.shared.disk.run(READ_LANE, move || {
            let _ = rustix::fs::fadvise(&file, start, (end - start).try_into().ok(), Advice::WillNeed);
            (start..end)
                .step_by(64 << 10)
                .chain([end - 1])
                .try_for_each(|offset| file.read_at(&mut [0], offset).map(drop))
        });
        match connection.deadline.race(job).await.map_err(disk_interrupted)? {
            Ok(Ok(())) => self.warm_until = end,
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
