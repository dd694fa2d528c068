//! Sends a file, one batch in each turn, and leaves what the disk has yet to deliver to a worker.

use std::fs::File;
use std::future::poll_fn;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::fs::Advice;
use rustix::io::{Errno, ReadWriteFlags};

use crate::file_store::{Change, FileVersion, OpenFile, WatchedFile};
use crate::runtime::buffers::{self, MAX_BATCH};
use crate::runtime::deadline::{self, Interrupt};
use crate::runtime::ring;
use crate::service::connection::{Connection, Served};
use crate::service::http::client::Client;
use crate::service::http::exchange::Exchange;
use crate::service::pause::state::{DownloadState, RequestSummary};
use crate::telemetry::outcome::{Outcome, Reason};

const READ_AHEAD: u64 = 8 * MAX_BATCH as u64;
/// What a worker has read waits for room, so the downloads of one connection share this much.
const MAX_ON_WORKERS: usize = 2 * MAX_BATCH;
/// After this, what a worker has read may have been evicted again.
const STAYS_CACHED: Duration = Duration::from_secs(5);

pub struct Download {
    open: Rc<OpenFile>,
    version: FileVersion,
    path: Arc<Path>,
    left: Range<u64>,
    /// How far a worker has brought the file into memory, and when.
    cached: Option<(u64, Instant)>,
}

impl Download {
    pub fn new(open: Rc<OpenFile>, version: FileVersion, path: Arc<Path>, range: Range<u64>) -> Self {
        Self { open, version, path, left: range, cached: None }
    }

    pub fn resume(connection: &Connection, state: &DownloadState, file: OwnedFd) -> Self {
        let path = Path::new(&state.path);
        let open = connection.shard.open_files.adopt(state.classes, file.into(), state.version.inode, path);
        Self::new(open, state.version, path.into(), state.left.clone())
    }

    /// The file is a duplicate, since other downloads may share the descriptor.
    pub fn save(&self, keep_alive: bool, request: &RequestSummary) -> std::io::Result<(DownloadState, OwnedFd)> {
        let path = self.path.as_os_str().to_owned();
        let Self { version, .. } = *self;
        let state = DownloadState {
            path,
            version,
            classes: self.open.classes,
            left: self.left.clone(),
            keep_alive,
            request: request.clone(),
        };
        Ok((state, self.open.file.try_clone()?.into()))
    }

    pub async fn send<C: Client>(&mut self, exchange: &mut Exchange<'_, C>) -> Result<Served, Outcome> {
        let _listed = exchange.route_label().map(|route| exchange.connection.requests.add(route));
        loop {
            let left = self.left.end - self.left.start;
            // What `sendfile` cannot send stays in the file, so there is no need to ask the socket how much room it has.
            let uses_kernel = left > 1 && exchange.client.takes_files();
            let space = space_unless_pausing(exchange, if uses_kernel { 0 } else { left }).await?;
            let Some(space) = space.map(|space| if uses_kernel { MAX_BATCH } else { space }) else {
                return Ok(Served::Paused);
            };
            let count = left.min(space as u64) as usize;
            // The last byte is always copied, so that the file can be checked between reading and sending it.
            let before_last = count.min(left as usize - 1);
            let sent = if before_last > 0 && exchange.client.takes_files() {
                self.send_by_kernel(exchange, before_last).await?
            } else {
                self.copy(exchange, count).await?
            };
            let Some(sent) = sent else { return Ok(Served::Paused) };
            if sent == 0 {
                return Err(file_failed("it was cut short while it was being sent"));
            }
            self.left.start += sent as u64;
            if self.left.is_empty() {
                return Ok(Served::Completed);
            }
            ring::yield_turn().await;
        }
    }

    /// Returns `None` if the download must pause.
    async fn copy<C: Client>(
        &mut self,
        exchange: &mut Exchange<'_, C>,
        count: usize,
    ) -> Result<Option<usize>, Outcome> {
        let sent = buffers::with_plaintext(|buffer| {
            match read_cached(&self.open.file, &mut buffer[..count], self.left.start) {
                Ok(length) if FileVersion::of(&self.open.file) == Ok(self.version) => {
                    self.send_read(exchange, &buffer[..length]).map(Some)
                }
                Ok(_) | Err(Errno::AGAIN | Errno::OPNOTSUPP) => Ok(None),
                Err(error) => Err(file_failed(error)),
            }
        })?;
        if sent.is_some() {
            return Ok(sent);
        }
        // Some file systems cannot say what is in memory. On them every batch is read by a worker.
        let left = self.left.clone();
        let count = count.min(MAX_ON_WORKERS / exchange.connection.requests.slots().iter().flatten().count().max(1));
        let read = move |file: &File| {
            let _ = rustix::fs::fadvise(
                file,
                left.start,
                (left.end - left.start).min(READ_AHEAD).try_into().ok(),
                Advice::WillNeed,
            );
            let mut bytes = vec![0; count];
            file.read_at(&mut bytes, left.start).map(|length| bytes.truncate(length)).map(|()| bytes)
        };
        let bytes = self.on_worker(exchange, read).await?.map_err(file_failed)?;
        self.check_version(exchange).await?;
        // Other streams may have taken the room meanwhile, or the key may have had to change.
        let space = space_unless_pausing(exchange, self.left.end - self.left.start).await?;
        space.map(|space| self.send_read(exchange, &bytes[..bytes.len().min(space)])).transpose()
    }

    fn send_read<C: Client>(&self, exchange: &mut Exchange<'_, C>, bytes: &[u8]) -> Result<usize, Outcome> {
        exchange.client.send(bytes, self.left.start + bytes.len() as u64 == self.left.end).map(|()| bytes.len())
    }

    /// Returns `None` if the download must pause.
    async fn send_by_kernel<C: Client>(
        &mut self,
        exchange: &mut Exchange<'_, C>,
        count: usize,
    ) -> Result<Option<usize>, Outcome> {
        self.check_version(exchange).await?;
        self.bring_into_memory(exchange, count).await?;
        poll_fn(|context| {
            if let Poll::Ready(reason) = exchange.poll_idle(context) {
                return Poll::Ready(Err(reason.into()));
            }
            if exchange.client.must_pause(context) {
                return Poll::Ready(exchange.client.flush().map(|()| None));
            }
            exchange.client.poll_send_file(context, &self.open.file, self.left.start, count).map_ok(Some)
        })
        .await
    }

    /// `sendfile` cannot be told not to wait, so the batch's two ends stand for all of it.
    async fn bring_into_memory<C>(&mut self, exchange: &Exchange<'_, C>, count: usize) -> Result<(), Outcome> {
        let start = self.left.start;
        let end = start + count as u64;
        let is_cached = |offset| read_cached(&self.open.file, &mut [0], offset).is_ok();
        if self.cached.is_some_and(|(until, since)| end <= until && deadline::now() - since < STAYS_CACHED)
            || (is_cached(start) && is_cached(end - 1))
        {
            return Ok(());
        }
        let end = self.left.end.min(start + READ_AHEAD).max(end);
        let read = move |file: &File| {
            let _ = rustix::fs::fadvise(file, start, (end - start).try_into().ok(), Advice::WillNeed);
            (start..end)
                .step_by(64 << 10)
                .chain([end - 1])
                .try_for_each(|offset| file.read_at(&mut [0], offset).map(drop))
        };
        self.on_worker(exchange, read).await?.map_err(file_failed)?;
        self.cached = Some((end, deadline::now()));
        Ok(())
    }

    /// Fails if the file no longer holds the version that the reply began with.
    async fn check_version<C>(&mut self, exchange: &Exchange<'_, C>) -> Result<(), Outcome> {
        let now = FileVersion::of(&self.open.file).map_err(file_failed)?;
        let is_same = match self.version.change_to(&now) {
            Change::None => true,
            Change::Contents => false,
            Change::Unknown => {
                let (file, before, path) = (self.open.file.clone(), self.version, self.path.clone());
                self.on_worker(exchange, move |_| file.is_unwritten_since(&before) || !now.is_at(&path)).await?
            }
        };
        self.version = now;
        if is_same {
            Ok(())
        } else {
            Err(file_failed("it was changed while it was being sent; replace files by renaming"))
        }
    }

    async fn on_worker<C, T: Send + 'static>(
        &self,
        exchange: &Exchange<'_, C>,
        job: impl FnOnce(&File) -> T + Send + 'static,
    ) -> Result<T, Outcome> {
        let file = self.open.file.clone();
        exchange.deadline.set(exchange.timeouts.idle);
        let job = exchange.connection.shard.process.disk.run(self.open.classes.reads, move || job(&file));
        exchange
            .deadline
            .race(job)
            .await
            .map_err(disk_interrupted)?
            .map_err(|_| file_failed("the disk is not keeping up"))
    }
}

/// Waits until some of the `left` bytes can be sent, and returns how many. It returns `None` if the download must pause.
async fn space_unless_pausing<C: Client>(exchange: &mut Exchange<'_, C>, left: u64) -> Result<Option<usize>, Outcome> {
    poll_fn(|context| match exchange.client.must_pause(context) {
        true => Poll::Ready(exchange.client.flush().map(|()| None)),
        false => exchange.poll_space(context, left).map_ok(Some),
    })
    .await
}

/// Reads only what is in memory.
fn read_cached(file: &WatchedFile, buffer: &mut [u8], offset: u64) -> Result<usize, Errno> {
    let flags = if file.is_in_memory() { ReadWriteFlags::empty() } else { ReadWriteFlags::NOWAIT };
    rustix::io::preadv2(&**file, &mut [IoSliceMut::new(buffer)], offset, flags)
}

fn file_failed(cause: impl std::fmt::Display) -> Outcome {
    Outcome::because(Reason::FileFailed, cause)
}

pub fn disk_interrupted(interrupt: Interrupt) -> Outcome {
    match interrupt {
        Interrupt::Stopped => Reason::Shutdown.into(),
        _ => file_failed("the disk did not answer within timeouts.idle"),
    }
}
